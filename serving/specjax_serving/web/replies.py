"""Errors and server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from specjax import InputError
from specjax_serving.errors import EXPECTED, status_of
from specjax_serving.service import Service

SERVICE = web.AppKey("service", Service)

type Json = dict[str, Any]


def error_body(status: int, kind: str, message: str, field: str | None = None) -> Json:
    return {"error": {"message": message, "type": kind, "param": field, "code": status}}


def describe(error: Exception) -> Json:
    status, field = status_of(error), error.field if isinstance(error, InputError) else None
    return error_body(status.http, status.name, str(error)[:1000], field)


def error_response(body: Json) -> web.Response:
    return web.json_response(body, status=body["error"]["code"])


async def send_events(request: web.Request, events: AsyncIterator[Json]) -> web.StreamResponse:
    """Streams `events`. A failure part-way becomes a last event, since the status has been sent."""
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )

    async def send(data: str) -> None:
        async with asyncio.timeout(request.app[SERVICE].options.send_timeout):
            await response.write(f"data: {data}\n\n".encode())

    try:
        await response.prepare(request)
        try:
            async for event in events:
                await send(json.dumps(event))
        except EXPECTED as error:
            await send(json.dumps(describe(error)))
        await send("[DONE]")
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return response
