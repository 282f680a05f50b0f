"""An engine whose model says what a test tells it to."""

import collections
import dataclasses
import functools
import json
import shutil

import numpy as np
import tokenizers

from specjax import Engine
from specjax.text.tokenizer import Tokenizer
from tests.support.engines import SMALL, copy_of

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
HERMES_TEMPLATE = """{% if tools %}<|turn|>system
Tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}</s>{% endif %}
{% for m in messages %}<|turn|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}{{ "\n" if m.content or not loop.first }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}</s>{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant
{{ "<think></think>" if enable_thinking is false }}{% endif %}"""


def hermes_call(name, /, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def tool_model(tmp_path, tokenizer=None):
    """The tiny Qwen3's shape, with a Hermes template, or with the tokenizer in another folder."""
    folder = copy_of("qwen3", tmp_path)
    if tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            if (tokenizer / name).exists():
                shutil.copyfile(tokenizer / name, folder / name)
    else:
        built = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        built.add_tokens(MARKERS)
        built.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(HERMES_TEMPLATE)
    loaded = Tokenizer(folder)
    config = json.loads((folder / "config.json").read_text())
    config["vocab_size"] = -(-loaded.size // 64) * 64
    config |= {"eos_token_id": loaded.eos_id, "max_position_embeddings": 2**18}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink()
    (folder / "model.safetensors").unlink()
    return folder


class _Script:
    """In place of a grammar's matcher, it allows only the script's next token."""

    error = None

    def __init__(self, tokens):
        self.tokens = tokens

    def advance(self, tokens):
        self.tokens = self.tokens[len(tokens) :]
        return tokens

    def mask_tree(self, tokens, parents, valid, masks):
        depths = {0: 0}
        for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
            depth = depths.get(parent, len(self.tokens)) + 1
            if (
                node
                and valid[node]
                and depth < len(self.tokens)
                and token == self.tokens[depth - 1]
            ):
                depths[node] = depth
            valid[node] = node in depths
            if valid[node]:
                word, bit = divmod(self.tokens[depths[node]], 32)
                masks[node] = 0
                masks[node, word] = np.uint32(1 << bit)


class ScriptedEngine(Engine):
    """Real from the prompt to the request, and from the tokens to the deltas. Weights are random.

    With `run_model` so is all between: the script is forced on the model as a grammar would be.
    Without it nothing is compiled, no token is cached, and each round brings three tokens.
    """

    def __init__(self, folder, run_model=False, **options):
        sizes = {"context_length": 8192, "max_total_tokens": options.get("context_length", 8192)}
        super().__init__(folder, **SMALL | sizes | {"load_format": "dummy"} | options)
        self.prompts = []
        self._replies = collections.deque()
        if not run_model:
            self._on_each(lambda core: setattr(core, "add", _play))
        self._run_model = run_model

    def script(self, *replies):
        """The next replies, in order, as text. A marker in one is the real token."""
        self._replies = collections.deque(replies)

    def reply(self, prompt):
        return self._replies.popleft()

    def _prepare(self, *arguments, **keywords):
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=False)
        for sample in super()._prepare(*arguments, **keywords):
            self.prompts.append(decode(sample.request.tokens))
            tokens = self.tokenizer.encode(self.reply(self.prompts[-1]), add_special_tokens=False)
            if self._run_model:
                sample.output.params = dataclasses.replace(sample.output.params, regex=".*")
                sample.request.is_ready = None
            yield sample._replace(matcher=_Script([*tokens, self.tokenizer.eos_id]))


def _play(req):
    tokens = req.matcher.tokens
    while not req.output.finish_reason:
        taken, tokens = tokens[:3], tokens[3:] or tokens[-1:]
        kept = req.output.extend(taken, [0.0] * len(taken), [{token: 0.0} for token in taken])
        req.output.count_rounds(1, len(kept), len(taken) - 1)
        if req.streams or req.output.finish_reason:
            req.send(req.output.take_delta(0))
