"""/v1/completions"""

import codecs
from collections.abc import Sequence

from aiohttp import web

from specjax import Delta, InputError, SamplingParams
from specjax.engine.output import TopLogprobs
from specjax.engine.prompts import each_prompt
from specjax.errors import check_int
from specjax.loading.tokenizer import Tokenizer
from specjax.sampling.params import MAX_TOP_LOGPROBS
from specjax_serving.web.fields import read_fields
from specjax_serving.web.openai import read_common, respond
from specjax_serving.web.replies import SERVICE, Json

type _Scored = tuple[int, float | None, TopLogprobs | None]


def _scored(
    ids: Sequence[int], logprobs: Sequence[float], tops: Sequence[TopLogprobs] | None
) -> list[_Scored]:
    # A request that was aborted in its prompt has fewer scores than tokens.
    return list(zip(ids, logprobs, tops or [{}] * len(ids), strict=False))


class _Choice:
    """Writes one sample's text and logprobs, with its prompt in front if that is echoed."""

    def __init__(self, tokenizer: Tokenizer | None, prompt: list[int], echo: str | None) -> None:
        self._tokenizer, self._prompt, self._echo = tokenizer, prompt, echo
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def write(self, delta: Delta) -> Json:
        text, self._echo = (self._echo or "") + delta.text, None
        if delta.logprobs is None:
            return {"text": text, "logprobs": None}
        scored = _scored(delta.token_ids, delta.logprobs, delta.top_logprobs)
        if prompt := delta.prompt_logprobs:
            rest = _scored(self._prompt[1:], prompt.logprobs, prompt.top_logprobs)
            scored = [(self._prompt[0], None, None), *rest, *scored]
        logprobs = {
            "tokens": [self._spell(token) for token, _, _ in scored],
            "token_logprobs": [logprob for _, logprob, _ in scored],
            "top_logprobs": [
                {self._spell(t): v for t, v in top.items()} if top else None for _, _, top in scored
            ],
            "text_offset": [self._advance(token) for token, _, _ in scored],
        }
        return {"text": text, "logprobs": logprobs}

    def _spell(self, token: int) -> str:
        if self._tokenizer is None:
            return f"token_id:{token}"
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _advance(self, token: int) -> int:
        start = self._offset
        if self._tokenizer:
            self._offset += len(self._characters.decode(self._tokenizer.token_bytes(token)))
        return start


async def completions(request: web.Request) -> web.StreamResponse:
    service, fields = request.app[SERVICE], await read_fields(request)
    if (prompt := fields.take("prompt")) is None:
        raise InputError("prompt", "is missing")
    prompts, echo = each_prompt(prompt), fields.switch("echo")
    common = read_common(fields, least_tokens=0 if echo else 1)
    if (top := fields.take("logprobs")) is not None:
        check_int("logprobs", top, 0, MAX_TOP_LOGPROBS)
    most = common.sampling.pop("max_new_tokens", 16)
    params = SamplingParams(
        max_new_tokens=max(most, 1),
        logprobs=top is not None,
        top_logprobs=top or 0,
        prompt_logprobs=echo and top is not None,
        **common.sampling,
    )
    fields.finish()
    tokenizer = service.engine.tokenizer

    def echoed(given: object, ids: list[int]) -> str:
        if isinstance(given, str):
            return given
        return tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else ""

    async with service.generate(prompts, [params] * len(prompts)) as call:
        choices = [
            _Choice(tokenizer, ids, echoed(prompts[i // params.n], ids) if echo else None)
            for i, ids in enumerate(call.prompts)
        ]
        if most == 0:
            call.only_scores = set(range(len(choices)))
        return await respond(
            request,
            common,
            call,
            "text_completion",
            lambda delta: choices[delta.index].write(delta),
        )
