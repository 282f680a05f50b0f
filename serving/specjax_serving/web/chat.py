"""/v1/chat/completions"""

from collections.abc import Mapping

from aiohttp import web

from specjax import Delta, InputError, SamplingParams
from specjax.loading.tokenizer import Tokenizer
from specjax_serving.web.fields import read_fields
from specjax_serving.web.openai import read_common, respond
from specjax_serving.web.reasoning import ReasoningSplitter
from specjax_serving.web.replies import SERVICE, Json


def _logprobs(tokenizer: Tokenizer, delta: Delta) -> Json | None:
    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    if delta.logprobs is None:
        return None
    tops = delta.top_logprobs or [{}] * len(delta.logprobs)
    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
        for token, logprob, top in zip(delta.token_ids, delta.logprobs, tops, strict=True)
    ]
    return {"content": content}


def _splitter(tokenizer: Tokenizer, prompt: list[int]) -> ReasoningSplitter | None:
    marks, last = tokenizer.thinking_ids, tokenizer.last_thinking_mark(prompt)
    return None if marks is None or last == marks[1] else ReasoningSplitter(last == marks[0])


async def chat_completions(request: web.Request) -> web.StreamResponse:
    service, fields = request.app[SERVICE], await read_fields(request)
    messages, common = fields.take("messages"), read_common(fields)
    if not messages or not isinstance(messages, list) or not isinstance(messages[0], Mapping):
        raise InputError("messages", "must be a list of at least one message")
    variables = fields.section("chat_template_kwargs").rest()
    separate = fields.switch("separate_reasoning", True)
    params = SamplingParams(
        max_new_tokens=common.sampling.pop("max_new_tokens", None),
        logprobs=fields.take("logprobs", False),
        top_logprobs=fields.take("top_logprobs", 0),
        allow_thinking=True,
        **common.sampling,
    )
    fields.finish()

    async with service.generate([messages], [params], variables) as call:
        tokenizer, begun = service.engine.tokenizer, set()
        assert tokenizer
        splitters = [_splitter(tokenizer, prompt) if separate else None for prompt in call.prompts]

        def content(delta: Delta) -> Json:
            message: Json = {"content": delta.text}
            if splitter := splitters[delta.index]:
                reasoning, answer = splitter.push(delta.text, last=delta.result is not None)
                message = {"content": answer, "reasoning_content": reasoning or None}
            if delta.index not in begun:
                begun.add(delta.index)
                message["role"] = "assistant"
            return {
                "delta" if common.stream else "message": message,
                "logprobs": _logprobs(tokenizer, delta),
            }

        return await respond(
            request, common, call, "chat.completion" + ".chunk" * common.stream, content
        )
