"""What the two OpenAI endpoints share: their common fields, the envelope and usage."""

import dataclasses
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from aiohttp import web

from specjax import Delta, InputError, Result
from specjax.engine.output import accept_length
from specjax.errors import check_int
from specjax_serving.service import Call, result_of
from specjax_serving.web.fields import Fields
from specjax_serving.web.replies import SERVICE, Json, send_events, send_json


@dataclasses.dataclass(frozen=True)
class Common:
    sampling: dict[str, Any]
    model: str | None
    stream: bool
    stream_usage: bool


def _response_schema(form: Fields) -> object:
    kind, schema = form.take("type", "text"), None
    if kind == "json_object":
        schema = {"type": "object"}
    elif kind == "json_schema":
        schema = form.section("json_schema").take("schema")  # Its other fields only describe it.
        if schema is None:
            raise InputError("response_format", "json_schema needs a schema")
    elif kind != "text":
        raise InputError("response_format", f"type {kind!r} is not supported")
    form.finish()
    return schema


def read_common(fields: Fields, least_tokens: int = 1) -> Common:
    sampling = fields.sampling(
        max_tokens="max_new_tokens",
        max_completion_tokens="max_new_tokens",
        min_tokens="min_new_tokens",
    )
    if "max_new_tokens" in sampling:  # Checked here too, to name it as the client did.
        check_int("max_tokens", sampling["max_new_tokens"], least_tokens)
    if (schema := _response_schema(fields.section("response_format"))) is not None:
        if "json_schema" in sampling:
            raise InputError("response_format", "can't be combined with json_schema")
        sampling["json_schema"] = schema
    for label in ("user", "metadata"):  # They ask for nothing.
        fields.take(label)
    options, model = fields.section("stream_options"), fields.take("model")
    common = Common(
        sampling, model and str(model), fields.switch("stream"), options.switch("include_usage")
    )
    options.finish()
    return common


def _usage(results: Sequence[Result], n: int) -> Json:
    firsts = results[::n]  # A prompt counts once, however many samples it has.
    prompt, completion = (
        sum(r.prompt_tokens for r in firsts),
        sum(len(r.token_ids) for r in results),
    )
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        "completion_tokens_details": {
            "accepted_prediction_tokens": sum(r.accepted_drafts for r in results),
            "rejected_prediction_tokens": sum(r.rejected_drafts for r in results),
        },
        "accept_length": accept_length(results),
    }


async def respond(
    request: web.Request, common: Common, call: Call, kind: str, content: Callable[[Delta], Json]
) -> web.StreamResponse:
    """`kind` is the response's "object", and `content` gives a choice's own fields."""
    head = {
        "id": f"{'chatcmpl' if kind.startswith('chat') else 'cmpl'}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": common.model or request.app[SERVICE].name,
    }
    n = common.sampling.get("n", 1)

    def choice(delta: Delta) -> Json:
        end = (
            {"matched_stop": delta.result.matched_stop, "seed": delta.result.seed}
            if delta.result
            else {}
        )
        return {"index": delta.index, "finish_reason": delta.finish_reason, **end, **content(delta)}

    async def events() -> AsyncIterator[Json]:
        ended = {}
        async for delta in call.deltas():
            yield head | {"choices": [choice(delta)]}
            if delta.result:
                ended[delta.index] = delta.result
        if common.stream_usage:
            yield head | {"choices": [], "usage": _usage([ended[i] for i in sorted(ended)], n)}

    if common.stream:
        return await send_events(request, events())
    samples = await call.whole()
    usage = _usage(list(map(result_of, samples)), n)
    before = json.dumps(head | {"usage": usage}).removesuffix("}") + ', "choices": ['
    return await send_json(request, map(choice, samples), before, "]}")


async def models(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    model = {
        "id": service.name,
        "object": "model",
        "created": int(service.started),
        "owned_by": "specjax",
        "max_model_len": service.engine.context_length,
    }
    return web.json_response(model if request.match_info else {"object": "list", "data": [model]})
