# Build from the repository's root:
#
#     docker build -f serving/deploy/Dockerfile -t specjax .
#
# EXTRAS=smg leaves CUDA out. JAX's wheels bring CUDA's libraries; the host gives only the driver.
FROM python:3.12-slim

ARG EXTRAS=cuda,smg
# The CPU kernels are compiled on first use.
RUN case "$EXTRAS" in *cuda*) ;; *) apt-get update \
    && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists/* ;; esac
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]" \
    && useradd --create-home specjax \
    && install --directory --owner specjax /cache

USER specjax
# Downloads and compiled steps go here. Mount a volume, and a restart skips both.
ENV XDG_CACHE_HOME=/cache
EXPOSE 30000 30001
HEALTHCHECK --start-period=15m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:30000/health')"]
ENTRYPOINT ["specjax", "serve", "--host", "0.0.0.0"]
