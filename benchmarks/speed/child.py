"""Runs a module in a process of its own, which times nothing until it is told to.

Both ends are here, and need only the standard library.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.speed import timing

_ROOT = Path(__file__).parents[2]

Fields = dict[str, Any]
Measurements = Iterable[tuple[str, Callable[[], Fields]]]


def serve(measurements: Callable[..., Measurements]) -> None:
    """The child's end. `measurements` takes the job, and yields each once it has warmed up."""
    ours = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print too.
    for name, measure in measurements(**json.loads(sys.stdin.readline())):
        print(name, file=ours)
        if not sys.stdin.readline():
            return
        print(json.dumps(measure()), file=ours)
        sys.stdin.readline()  # Preparing the next must wait until this stretch has ended.


def measured(python: str, module: str, job: Fields) -> Iterator[tuple[str, Fields]]:
    """The parent's end."""
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [python, "-m", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
        env={**os.environ, "PYTHONPATH": path},
    ) as process:

        def ask(line: str = "") -> str:
            with contextlib.suppress(BrokenPipeError):  # Its exit status says more.
                process.stdin.write(f"{line}\n")
            return process.stdout.readline().strip()

        name = ask(json.dumps(job))
        while name:
            with timing.stretch(name):
                answer = ask()
            if not answer:
                break
            yield name, json.loads(answer)
            name = ask()
        process.communicate()
    if process.returncode:
        raise RuntimeError(f"{python} -m {module} ended with status {process.returncode}")
