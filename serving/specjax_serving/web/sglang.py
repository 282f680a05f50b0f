"""SGLang's native routes."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from aiohttp import web

from specjax import Delta, InputError, Result, SamplingParams
from specjax.engine.output import TopLogprobs
from specjax.engine.prompts import each_prompt
from specjax.errors import check_int
from specjax.loading.tokenizer import Tokenizer
from specjax_serving import info
from specjax_serving.service import joined
from specjax_serving.web.fields import Fields, read_fields
from specjax_serving.web.replies import SERVICE, Json, send_events, send_json


def _params(given: Any, shared: Json) -> SamplingParams:
    fields = Fields("sampling_params", given)
    own = fields.sampling(
        max_new_tokens="max_new_tokens", min_new_tokens="min_new_tokens", sampling_seed="seed"
    )
    fields.finish()
    if "max_new_tokens" in given:  # Null runs to the limit, and 0 only scores the prompt.
        own["max_new_tokens"] = 1 if given["max_new_tokens"] == 0 else given["max_new_tokens"]
    return SamplingParams(**own, **shared)


def _logprobs(
    side: str,
    ids: Sequence[int],
    values: Sequence[float | None],
    tops: Sequence[TopLogprobs | None],
    speller: Tokenizer | None,
) -> Json:
    def triple(token: int, logprob: float | None) -> list[Any]:
        return [logprob, token, speller and speller.token_bytes(token).decode(errors="replace")]

    found: Json = {
        f"{side}_token_logprobs": [triple(*pair) for pair in zip(ids, values, strict=False)]
    }
    if any(tops):
        found[f"{side}_top_logprobs"] = [
            top and [triple(*pair) for pair in top.items()] for top in tops
        ]
    return found


def _ending(result: Result) -> Json:
    detail = {
        "length": {"length": len(result.token_ids)},
        "stop": {"matched": result.matched_stop},
        "abort": {},
    }
    return {
        "finish_reason": {"type": result.finish_reason} | detail[result.finish_reason],  # type: ignore[operator]
        "cached_tokens": result.cached_tokens,
        "seed": result.seed,
        "spec_verify_ct": result.rounds,
        "spec_accept_length": result.accept_length,
    }


async def generate(request: web.Request) -> web.StreamResponse:
    service, fields = request.app[SERVICE], await read_fields(request)
    text, ids = fields.take("text"), fields.take("input_ids")
    if (text is None) == (ids is None):
        raise InputError("text", "give either text or input_ids")
    given = ids if text is None else text
    prompts, stream, name = (
        each_prompt(given),
        fields.switch("stream"),
        fields.take("rid", uuid.uuid4().hex),
    )
    if not isinstance(name, str):
        raise InputError("rid", "must be one string")
    logprobs, top = fields.switch("return_logprob"), fields.take("top_logprobs_num", 0)
    start = check_int("logprob_start_len", fields.take("logprob_start_len", -1), -1)
    speller = service.engine.tokenizer if fields.switch("return_text_in_logprobs") else None
    shared = {"logprobs": logprobs, "top_logprobs": top, "prompt_logprobs": logprobs and start >= 0}
    sampling = fields.take("sampling_params", {})
    each = sampling if isinstance(sampling, list) else [sampling] * len(prompts)
    if len(each) != len(prompts):
        raise InputError("sampling_params", f"has {len(each)} entries for {len(prompts)} prompts")
    params = [_params(one, shared) for one in each]
    fields.finish()

    async with service.generate(prompts, params, request_id=name) as call:
        scoring = [
            one.get("max_new_tokens") == 0
            for one, p in zip(each, params, strict=True)
            for _ in range(p.n)
        ]
        call.only_scores = {index for index, wanted in enumerate(scoring) if wanted}

        def reply(so_far: Delta) -> Json:
            prompt = call.prompts[so_far.index]
            meta: Json = {
                "id": name,
                "finish_reason": None,
                "prompt_tokens": len(prompt),
                "completion_tokens": len(so_far.token_ids),
            }
            if so_far.logprobs is not None:
                meta |= _logprobs(
                    "output", so_far.token_ids, so_far.logprobs, so_far.top_logprobs or (), speller
                )
                meta["input_token_logprobs"] = []
            if scores := so_far.prompt_logprobs:
                values, tops = [None, *scores.logprobs], [None, *scores.top_logprobs]
                meta |= _logprobs("input", prompt[start:], values[start:], tops[start:], speller)
            if so_far.result:
                meta |= _ending(so_far.result) | {"e2e_latency": time.monotonic() - call.arrived}
            return {
                "index": so_far.index,
                "text": so_far.text,
                "output_ids": so_far.token_ids,
                "meta_info": meta,
            }

        async def events() -> AsyncIterator[Json]:
            so_far: dict[int, Delta] = {}  # Each event repeats all that came before.
            async for delta in call.deltas():
                earlier = so_far.get(delta.index)
                so_far[delta.index] = joined([earlier, delta]) if earlier else delta
                yield reply(so_far[delta.index])

        if stream:
            return await send_events(request, events())
        samples = await call.whole()
        brackets = ("", "") if prompts[0] == given and len(samples) == 1 else ("[", "]")
        return await send_json(request, map(reply, samples), *brackets)


async def abort_request(request: web.Request) -> web.Response:
    fields = await read_fields(request)
    if not isinstance(name := fields.take("rid"), str):
        raise InputError("rid", "must be one string")
    fields.finish()
    return web.json_response({"found": request.app[SERVICE].abort(name)})


async def flush_cache(request: web.Request) -> web.Response:
    await request.app[SERVICE].flush_cache()
    return web.Response(text="Cache flushed.\n")


async def get_model_info(request: web.Request) -> web.Response:
    return web.json_response(info.model_info(request.app[SERVICE]))


async def get_server_info(request: web.Request) -> web.Response:
    return web.json_response(await info.server_info(request.app[SERVICE]))
