"""The flags of `specjax serve`, besides the engine's."""

import argparse
import dataclasses
import logging
import os
from typing import Any

from specjax import InputError, commands
from specjax.commands import API_KEY_VARIABLE
from specjax.errors import check_int

logger = logging.getLogger(__name__)

# SGLang's flags that have nothing to do here, and why.
_CUDA_ONLY = "it picks machinery that specjax doesn't have"
_NEEDLESS_VALUES = {
    "--attention-backend": _CUDA_ONLY,
    "--moe-runner-backend": _CUDA_ONLY,
    "--cuda-graph-max-bs": _CUDA_ONLY,
    "--scheduler-recv-interval": _CUDA_ONLY,
    "--reasoning-parser": "reasoning is split off whenever the model has <think> tokens",
}
_NEEDLESS_SWITCHES = {
    "--disable-cuda-graph": _CUDA_ONLY,
    "--enable-symm-mem": _CUDA_ONLY,
    "--trust-remote-code": "code from a checkpoint is never run",
    "--enable-metrics": "/metrics is always on",
}


def _flag(default: Any, text: str, low: int = 1, high: int = 2**31 - 1) -> Any:
    return dataclasses.field(default=default, metadata={"help": text, "range": (low, high)})


@dataclasses.dataclass(frozen=True)
class ServerOptions:
    host: str = _flag("127.0.0.1", "the address to listen on")
    port: int = _flag(30000, "for HTTP; 0 picks a free one", 0, 65535)
    grpc_port: int = _flag(-1, "for gRPC; 0 picks a free one; default: --port + 1", -1, 65535)
    served_model_name: str | None = _flag(None, "default: --model-path")
    stream_interval: int = _flag(1, "the fewest tokens in a streamed message")
    api_key: str | None = _flag(None, f"needed by all but health checks; or set {API_KEY_VARIABLE}")
    ssl_certfile: str | None = _flag(None, "a PEM certificate chain: turns TLS on")
    ssl_keyfile: str | None = _flag(None, "its private key, if that is in another file")
    max_body_bytes: int = _flag(4 * 2**20, "the largest request")
    max_n: int = _flag(128, "the most samples of one prompt")
    max_stop_strings: int = _flag(32, "the most stop strings in a request")
    max_stop_length: int = _flag(256, "the most characters in one")
    max_schema_bytes: int = _flag(2**16, "the largest JSON schema or regex")
    max_queued_requests: int = _flag(4096, "the most samples that wait, run or are being sent")
    send_timeout: int = _flag(60, "seconds after which a reader that takes nothing is dropped")
    watchdog_timeout: int = _flag(300, "seconds after which a step counts as stalled")
    drain_timeout: int = _flag(30, "seconds that requests get to finish after SIGTERM", 0)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                check_int(field.name, getattr(self, field.name), *field.metadata["range"])
        for name in ("host", "api_key"):  # An unset shell variable must not open the server up.
            if getattr(self, name) == "":
                raise InputError(name, "is empty")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise InputError("ssl_keyfile", "needs ssl_certfile")
        if self.grpc_port < 0:
            object.__setattr__(self, "grpc_port", self.port and self.port % 65535 + 1)


class _Needless(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        logger.warning("Ignoring %s: %s.", flag, self.const)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    for field in dataclasses.fields(ServerOptions):
        kind = int if field.type is int else str
        flag, text = commands.flag(field.name), field.metadata["help"]
        group.add_argument(
            flag, type=kind, default=field.default, help=text, metavar=kind.__name__.upper()
        )
    for flags, values in ((_NEEDLESS_VALUES, None), (_NEEDLESS_SWITCHES, 0)):
        for flag, why in flags.items():
            parser.add_argument(
                flag, action=_Needless, nargs=values, const=why, help=argparse.SUPPRESS
            )
    commands.add_engine_flags(parser, model=None)


def server_options(args: argparse.Namespace) -> ServerOptions:
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(ServerOptions)}
    if given["api_key"] is None:
        given["api_key"] = os.environ.get(API_KEY_VARIABLE)
    return ServerOptions(**given)
