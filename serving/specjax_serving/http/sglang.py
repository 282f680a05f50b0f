"""SGLang's native routes."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import pydantic
from aiohttp import web

from specjax import Delta, InputError, Result, SamplingParams
from specjax.text.tokenizer import Tokenizer
from specjax_serving import info
from specjax_serving.http.body import read_body
from specjax_serving.http.replies import SERVICE, Json, rows, send_events, send_json
from specjax_serving.metrics import accept_length
from specjax_serving.requests import Fields, Sampling
from specjax_serving.scores import Scored, output_scores, prompt_scores
from specjax_serving.service import Service, joined


class _Request(Fields):
    text: object = None
    input_ids: object = None
    sampling_params: object = {}  # One object, or a list that is counted before it is read.
    stream: bool = False
    rid: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex)
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    priority: int = 0
    return_logprob: bool = False
    top_logprobs_num: int = 0
    logprob_start_len: int = pydantic.Field(-1, ge=-1)
    return_text_in_logprobs: bool = False


class _Sampling(Sampling):
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    sampling_seed: int | None = None


class _Abort(Fields):
    rid: str | None = None
    abort_all: bool = False


def _params(service: Service, body: _Request, given: object) -> SamplingParams:
    if not isinstance(given, dict):
        raise InputError("sampling_params", "must be a JSON object")
    sampling = _Sampling.parse(given, service.options)
    others: Json = {
        "min_new_tokens": sampling.min_new_tokens,
        "logprobs": body.return_logprob,
        "top_logprobs": body.top_logprobs_num,
        "prompt_logprobs": body.return_logprob and body.logprob_start_len >= 0,
    }
    if "max_new_tokens" in given:  # Null runs to the limit, and 0 only scores the prompt.
        others["max_new_tokens"] = sampling.max_new_tokens
    if sampling.sampling_seed is not None:
        others["seed"] = sampling.sampling_seed
    if sampling.cache_salt is None:
        others["cache_salt"] = body.cache_salt
    if sampling.prompt_cache_key is None:
        others["prompt_cache_key"] = body.prompt_cache_key or None
    if sampling.priority is None:
        others["priority"] = body.priority
    return sampling.params(service.sampling_defaults, **others)


async def _params_for_each(
    service: Service, body: _Request, size: int, count: int
) -> list[SamplingParams]:
    given: Any = body.sampling_params
    if not isinstance(given, list):
        shared = await service.workers.read(size, _params, service, body, given)
        return [shared] * count
    if len(given) != count:
        raise InputError("sampling_params", f"has {len(given)} entries for {count} prompts")
    return await service.workers.run(size, lambda: [_params(service, body, x) for x in given])


def _logprobs(
    side: str,
    scored: Callable[[], Iterator[Scored]],
    count: int,
    with_top: bool,
    speller: Tokenizer | None,
) -> Json:
    def triple(token: int, logprob: float | None) -> list[object]:
        return [logprob, token, speller and speller.token_bytes(token).decode(errors="replace")]

    own = (triple(token, logprob) for token, logprob, _ in scored())
    found: Json = {f"{side}_token_logprobs": rows(own, count)}
    if with_top:
        tops = ([triple(*pair) for pair in top.items()] or None for _, _, top in scored())
        found[f"{side}_top_logprobs"] = rows(tops, count)
    return found


def _all_logprobs(
    body: _Request, prompt: Sequence[int], so_far: Delta, speller: Tokenizer | None
) -> Json:
    start = body.logprob_start_len
    with_top = body.top_logprobs_num > 0
    found = _logprobs(
        "output", lambda: output_scores(so_far), len(so_far.token_ids), with_top, speller
    )
    if so_far.prompt_logprobs is None:
        return found | {"input_token_logprobs": []}
    return found | _logprobs(
        "input",
        lambda: prompt_scores(prompt, so_far, start),
        len(prompt) - start,
        with_top,
        speller,
    )


def _ending(result: Result) -> Json:
    detail: dict[str, Json] = {
        "length": {"length": len(result.token_ids)},
        "stop": {"matched": result.matched_stop},
        "abort": {},
    }
    return {
        "finish_reason": {"type": result.finish_reason} | detail[result.finish_reason],
        "cached_tokens": result.cached_tokens,
        "seed": result.seed,
        "spec_verify_ct": result.rounds,
        "spec_accept_length": result.accept_length,
        "weight_versions": result.weight_versions,
        "weight_version_starts": result.weight_version_starts,
    }


async def generate(request: web.Request) -> web.StreamResponse:
    service = request.app[SERVICE]
    body, size = await read_body(request, _Request)
    if (body.text is None) == (body.input_ids is None):
        raise InputError("text", "give either text or input_ids")
    given = body.input_ids if body.text is None else body.text
    prompts = service.counted_prompts(given)
    params = await _params_for_each(service, body, size, len(prompts))
    speller = service.engine.tokenizer if body.return_text_in_logprobs else None

    async with service.generate(prompts, params, size, request_id=body.rid) as call:

        def reply(so_far: Delta) -> Json:
            prompt = call.prompts[so_far.index]
            meta: Json = {
                "id": body.rid,
                "finish_reason": None,
                "prompt_tokens": len(prompt),
                "completion_tokens": len(so_far.token_ids),
                "weight_version": so_far.weight_version or service.engine.weight_version,
            }
            if so_far.logprobs is not None:
                meta |= _all_logprobs(body, prompt, so_far, speller)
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

        if body.stream:
            return await send_events(request, events())
        samples = await call.whole()
        brackets = ("", "") if prompts[0] is given and len(samples) == 1 else ("[", "]")
        return await send_json(request, map(reply, samples), *brackets)


async def abort_request(request: web.Request) -> web.Response:
    body, _ = await read_body(request, _Abort)
    if body.rid is None and not body.abort_all:
        raise InputError("rid", "is missing")
    service = request.app[SERVICE]
    found = service.abort_all() if body.abort_all else service.abort(body.rid)
    return web.json_response({"found": found})


async def flush_cache(request: web.Request) -> web.Response:
    await request.app[SERVICE].flush_cache()
    return web.Response(text="Cache flushed.\n")


def _paths(service: Service) -> Json:
    options = service.engine.options
    return {
        "model_path": service.engine.model_path,
        "tokenizer_path": options.tokenizer_path or options.model_path,
        "served_model_name": service.name,
    }


async def model_info(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    return web.json_response(info.model_info(service) | _paths(service) | {"is_generation": True})


async def server_info(request: web.Request) -> web.Response:
    """SGLang's benchmarks read `internal_states`, with an entry for each replica or DP rank."""
    service = request.app[SERVICE]
    engine = service.engine
    ours = await info.server_info(service)
    ranks = engine.options.attention_dp_size
    state = {
        # A benchmark flushes the cache before each case, and expects that case's own figure.
        "avg_spec_accept_length": accept_length(service.metrics.stats, service.stats_at_flush),
        "dp_size": engine.options.dp_size,
        "effective_max_running_requests_per_dp": -(-engine.max_running_requests // ranks),
        "memory_usage": {"token_capacity": engine.pool_tokens},
    }
    states = [state] * engine.options.dp_size
    return web.json_response(ours | _paths(service) | {"internal_states": states})
