"""What the gRPC services share: errors as status codes, and a limit on slow readers."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from specjax_serving.errors import EXPECTED, UnavailableError, status_of
from specjax_serving.service import Service

type Context = grpc.aio.ServicerContext[Any, Any]


def rpc[S, Q, R](
    method: Callable[[S, Q, Context], Awaitable[R]],
) -> Callable[[S, Q, Context], Awaitable[R]]:
    @functools.wraps(method)
    async def guarded(self: S, request: Q, context: Context) -> R:
        try:
            return await method(self, request, context)
        except EXPECTED as error:
            await context.abort(status_of(error).grpc, str(error)[:1000])

    return guarded


async def send(service: Service, context: Context, message: Message) -> None:
    try:
        async with asyncio.timeout(service.options.send_timeout):
            await context.write(message)
    except TimeoutError:
        raise UnavailableError("the stream was dropped, because nobody was reading it") from None


def set_fields(message: Message) -> dict[str, Any]:
    """The fields that the client set, with repeated ones and maps as lists and dicts."""
    return {
        field.name: dict(value)
        if hasattr(value, "keys")
        else list(value)
        if field.is_repeated
        else value
        for field, value in message.ListFields()
    }
