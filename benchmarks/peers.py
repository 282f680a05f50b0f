"""Starts other engines and servers, each in a process of its own."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from specjax import EngineError, SamplingParams, flags
from specjax.eval import servers
from specjax.eval.timing import Run, run_target

# Takes prompts, the sampling parameters of each, and optionally the number of clients.
type Generate = Callable[..., Run]

# vLLM stays on this host, and compiles no sampler, which greedy decoding wouldn't use.
_VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def _start(command: Sequence[object], **streams: Any) -> subprocess.Popen[str]:
    variables = _VLLM_VARIABLES | dict(os.environ)
    variables.pop(flags.API_KEY_VARIABLE, None)
    return subprocess.Popen(list(map(str, command)), env=variables, text=True, **streams)


class Peer:
    """One of the engines in peer_process.py. It is ready when this has been made."""

    def __init__(self, python: str, kind: str, **options: object) -> None:
        self._name = f"{kind} in {python}"
        command = python, "-P", Path(__file__).with_name("peer_process.py"), kind
        self._process = _start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=1)
        self.call(**options)

    def call(self, **arguments: object) -> tuple[float, Any]:
        """The seconds that it took there, and its result."""
        with contextlib.suppress(BrokenPipeError):  # The exit status says more.
            self._process.stdin.write(json.dumps(arguments) + "\n")
        if not (reply := self._process.stdout.readline()):
            raise EngineError(f"{self._name} ended with status {self._process.wait()}")
        return json.loads(reply)

    def generate(
        self, prompts: list[list[int]], params: list[SamplingParams], **sampling: object
    ) -> Run:
        """Greedy, unless vLLM's own `sampling` parameters say otherwise."""
        lengths = [own.max_new_tokens for own in params]
        stop_ids = list(params[0].stop_token_ids)
        seconds, counts = self.call(prompts=prompts, lengths=lengths, stop_ids=stop_ids, **sampling)
        return Run(seconds, [(count, None) for count in counts])

    def close(self) -> None:
        self._process.communicate()


def vllm_options(
    model: str, context: int | None, requests: int, cache_bytes: int
) -> dict[str, Any]:
    return {
        "model": model,
        "max_model_len": context,
        "max_num_seqs": requests,
        "kv_cache_memory_bytes": cache_bytes,
        "gpu_memory_utilization": 0.02,  # What must be free at its start. The pool's size is given.
    }


def as_flags(options: Mapping[str, object]) -> list[str]:
    """Keyword options as a command line, by the rules that specjax and vLLM share."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flags.flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [flags.flag(name), value if isinstance(value, str) else json.dumps(value)]
    return words


def serve(command: Sequence[str], flush_route: str | None = None) -> Generate:
    """Starts an OpenAI-compatible server on a free port, and waits for it. The caller ends it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    server = _start([*command, "--host", host, "--port", port], stdout=sys.stderr)

    async def ask(*requests: Any) -> Run:
        async with servers.over_http(f"{host}:{port}", None, None) as target:
            if flush_route and requests[0]:
                async with aiohttp.request("POST", f"http://{host}:{port}{flush_route}") as reply:
                    reply.raise_for_status()
            return await run_target(target, *requests)

    while server.poll() is None:
        with contextlib.suppress(EngineError):
            asyncio.run(ask([], []))
            return lambda *requests: asyncio.run(ask(*requests))
        time.sleep(0.5)
    raise EngineError(f"{' '.join(command[:4])} ended with status {server.returncode}")
