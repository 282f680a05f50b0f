"""Where a benchmark's requests go: an engine in this process, or a server."""

import argparse
import contextlib
import dataclasses
import json
import os
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from specjax import Engine, EngineError, InputError, SamplingParams, commands
from specjax.engine.prompts import Prompt
from specjax.eval.report import engine_facts


@dataclasses.dataclass(frozen=True)
class Piece:
    """Part of an answer. The last has its totals."""

    text: str
    tokens: int | None = None
    accept_length: float | None = None


@dataclasses.dataclass(frozen=True)
class Target:
    """Text goes as a user's message if the model has a chat template."""

    stream: Callable[[Prompt, SamplingParams], AsyncIterator[Piece]]
    facts: dict[str, Any]


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a running server, instead of an engine in this process")
    group.add_argument("--host", help="default: 127.0.0.1")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--port", type=int, help="its HTTP port; with --host, 30000 by default")
    where.add_argument("--grpc-port", type=int)
    where.add_argument("--base-url", help="any OpenAI-compatible API, as in http://host:8000/v1")
    group.add_argument("--api-key", help="default: the variable SPECJAX_API_KEY")


def names_a_server(args: argparse.Namespace) -> bool:
    return any(x is not None for x in (args.host, args.port, args.grpc_port, args.base_url))


def _changed(params: SamplingParams) -> dict[str, Any]:
    usual = vars(SamplingParams())
    always = "max_new_tokens", "temperature"  # Other servers' defaults differ.
    return {k: v for k, v in vars(params).items() if v != usual[k] or k in always}


def _messages(prompt: Prompt) -> list[Any]:
    """Text as a user's message, or the conversation that it is. Token ids make none."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return [{"role": x["role"], "content": x["content"]} for x in prompt if isinstance(x, dict)]


def of_engine(engine: Engine) -> Target:
    async def stream(prompt: Prompt, params: SamplingParams) -> AsyncIterator[Piece]:
        async for delta in engine.stream_async([commands.as_prompt(engine, prompt)], params):
            if result := delta.result:
                yield Piece(delta.text, len(result.token_ids), result.accept_length)
            else:
                yield Piece(delta.text)

    return Target(stream, {"target": "in process"} | engine_facts(engine))


@contextlib.asynccontextmanager
async def _in_process(args: argparse.Namespace) -> AsyncIterator[Target]:
    with Engine(**commands.engine_options(args)) as engine:
        engine.warm_up()
        yield of_engine(engine)


@contextlib.asynccontextmanager
async def _over_grpc(address: str, key: str | None) -> AsyncIterator[Target]:
    commands.find_serving()
    import grpc

    from specjax_serving import client

    async def stream(prompt: Prompt, params: SamplingParams) -> AsyncIterator[Piece]:
        given: Any = prompt
        if (messages := _messages(prompt)) and (
            model.has_chat_template or not isinstance(prompt, str)
        ):
            given = client.chat(messages)
        sampling = _changed(params)
        if "seed" in sampling:
            sampling["seed"] %= 2**64
        async for sample in connection.stream(given, client.SamplingParams(**sampling)):
            end = sample.summary
            yield (
                Piece(sample.text, end.completion_tokens, end.accept_length)
                if end.finish_reason
                else Piece(sample.text)
            )

    try:
        async with client.AsyncClient(address, api_key=key) as connection:
            model, server = await connection.model_info(), await connection.server_info()
            facts = {"device": server.device, "model": model.name, "kernels": server.kernels}
            yield Target(stream, {"target": f"gRPC at {address}"} | facts)
    except grpc.aio.AioRpcError as error:
        raise EngineError(f"{address}: {error.code().name}: {error.details()}") from error


@contextlib.asynccontextmanager
async def _over_http(url: str, key: str | None) -> AsyncIterator[Target]:
    import aiohttp

    async def checked(response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
        if not response.ok:
            raise EngineError(f"{response.url}: {response.status}: {(await response.text())[:300]}")
        return response

    async def post(prompt: Prompt, body: dict[str, Any]) -> aiohttp.ClientResponse:
        if messages := _messages(prompt):
            response = await session.post(
                f"{url}/chat/completions", json=body | {"messages": messages}
            )
            if response.ok or not isinstance(prompt, str):
                return response
            if "no chat template" not in await response.text():
                return response
        return await session.post(f"{url}/completions", json=body | {"prompt": prompt})

    async def stream(prompt: Prompt, params: SamplingParams) -> AsyncIterator[Piece]:
        names = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
        body = {names.get(name, name): value for name, value in _changed(params).items()}
        body |= {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        async with await checked(await post(prompt, body)) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:])
                if "error" in event:
                    raise EngineError(f"{url}: {event['error']}")
                for choice in event.get("choices") or ():
                    if choice.get("delta") in (
                        {"role": "assistant"},
                        {"role": "assistant", "content": ""},
                    ):
                        continue  # Some servers send this before any token exists.
                    message = choice.get("delta") or {"content": choice.get("text")}
                    yield Piece(
                        (message.get("reasoning_content") or "") + (message.get("content") or "")
                    )
                if usage := event.get("usage"):
                    yield Piece("", usage["completion_tokens"], usage.get("accept_length"))

    try:
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            read_bufsize=2**22,
        ) as session:
            listed = await (await checked(await session.get(f"{url}/models"))).json()
            model = listed["data"][0]["id"]
            yield Target(stream, {"target": url, "model": model, "device": "unknown (remote)"})
    except aiohttp.ClientError as error:
        raise EngineError(f"{url}: {type(error).__name__}: {error}") from error


def connect(args: argparse.Namespace) -> contextlib.AbstractAsyncContextManager[Target]:
    if not names_a_server(args):
        return _in_process(args)
    for name, value in commands.engine_options(args).items():
        if value not in (False, commands.DEFAULT_MODEL):
            raise InputError(name, "is an option of the server, not of its client")
    host, key = args.host or "127.0.0.1", args.api_key or os.environ.get(commands.API_KEY_VARIABLE)
    scheme, _, host = host.rpartition("://")
    if args.grpc_port is not None:
        return _over_grpc(f"{host}:{args.grpc_port}", key)
    url = (args.base_url or f"{scheme or 'http'}://{host}:{args.port or 30000}").rstrip("/")
    return _over_http(url if "/v1" in url else f"{url}/v1", key)


@dataclasses.dataclass(frozen=True)
class Timing:
    text: str
    first_token_s: float
    latency_s: float
    tokens: int
    accept_length: float | None


async def timed(
    target: Target, prompt: Prompt, params: SamplingParams, echo: bool = False
) -> Timing:
    start, first, pieces = time.perf_counter(), None, []
    async for piece in target.stream(prompt, params):
        first = first or time.perf_counter()
        pieces.append(piece)
        if echo:
            print(piece.text, end="", flush=True)
    if first is None or pieces[-1].tokens is None:
        raise EngineError(f"{target.facts['target']}: an answer ended without its token count")
    text, last = "".join(piece.text for piece in pieces), pieces[-1]
    return Timing(
        text, first - start, time.perf_counter() - start, last.tokens or 0, last.accept_length
    )
