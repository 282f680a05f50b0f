"""A tiny tokenizer with each family's markers, and replies played through the chat pipeline."""
# ruff: noqa: RUF001

import dataclasses
import functools
import itertools
import json
import re
import tempfile
import types
from pathlib import Path

import tokenizers

from specjax import ChatRequest, SamplingParams
from specjax.engine.inputs import Preparation
from specjax.engine.outputs import OutputProcessor
from specjax.text.events import merged
from specjax.text.grammar.masks import Grammars
from specjax.text.reply.parser import ReplyParser
from specjax.text.tokenizer import Tokenizer
from tests.support.chats import FIXTURES, HI
from tests.support.tool_samples import TOOLS

EOS = 1
_THINK = "<think> </think> "
_QWEN = _THINK + "<tool_call> </tool_call>"
_GLM = _QWEN + " <arg_key> </arg_key> <arg_value> </arg_value> <|observation|>"
_DEEPSEEK = _THINK + (
    "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜>"
    " <｜tool▁sep｜>"
)
# The added tokens of each family's tokenizer that a reply can hold.
MARKERS = {
    "hermes": _QWEN,
    "qwen3_coder": _QWEN,
    "llama3": "<|python_tag|> <|eom_id|>",
    "deepseekv3": _DEEPSEEK,
    "deepseekv31": _DEEPSEEK,
    "deepseekv32": _THINK + "｜DSML｜",
    "deepseekv4": _THINK + "｜DSML｜",
    "glm45": _GLM,
    "glm47": _GLM,
    "kimi_k2": _THINK + "<|tool_calls_section_begin|> <|tool_calls_section_end|>"
    " <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
    "gpt-oss": "<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|call|> <|return|>",
    "gemma4": '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>',
    "mistral": "[THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID]",
    "mistral_nemo": "[TOOL_CALLS]",
    "minimax-m2": _THINK + "<minimax:tool_call> </minimax:tool_call>",
}
# It knows no tools, so the pipeline lists them and writes earlier calls itself.
BARE_TEMPLATE = """{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}</s>{% endfor %}
<|turn|>{{ opening }}"""


@functools.cache
def _plain():
    return tokenizers.Tokenizer.from_file(str(FIXTURES / "qwen3/tokenizer.json"))


def spelled(text):
    """In ordinary tokens, whatever it says."""
    return _plain().encode(text).ids


class Family:
    """With a `template`, its format is detected, and the markers that it writes are tokens too."""

    def __init__(self, name, template=None):
        markers = MARKERS[name].split() + re.findall(r"<[|｜]\w+[|｜]>", template or "")
        built = tokenizers.Tokenizer.from_str(_plain().to_str())
        for marker in markers:
            is_special = marker.startswith(("<|", "["))
            built.add_tokens([tokenizers.AddedToken(marker, special=is_special, normalized=False)])
        settings = {"bos_token": "<s>", "eos_token": "</s>"}
        settings["chat_template"] = template or BARE_TEMPLATE
        with tempfile.TemporaryDirectory() as folder:
            built.save(f"{folder}/tokenizer.json")
            Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
            self.tokenizer = Tokenizer(Path(folder))
        self.tokenizer.tool_call_parser = None if template else name
        self.format = self.tokenizer.tool_format
        self.config = types.SimpleNamespace(vocab_size=self.tokenizer.size, eos_token_ids=(EOS,))
        self._grammars = Grammars(self.tokenizer, self.config, drafts=False)

    def tokens(self, text):
        """Markers in `text` are real."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def sample(self, request=None, **options):
        request = request or ChatRequest([HI], tools=TOOLS)
        usual = {"separate_reasoning": True, "seed": 0, "max_new_tokens": None}
        preparation = Preparation(self.config, self.tokenizer, self._grammars, 2**15, 2**15)
        (sample,) = preparation.samples(request, SamplingParams(**usual | options), None)
        return sample

    def output(self, max_new_tokens=10**6, **changes):
        """As `sample().output`, without the time that rendering takes."""
        options = dataclasses.replace(self._usual._parser.options, **changes)
        parser = ReplyParser(self.tokenizer, [], options, seed=0)
        usual = self._usual
        return OutputProcessor(0, 0, usual.params, max_new_tokens, usual._stop_ids, parser, None)

    @functools.cached_property
    def _usual(self):
        return self.sample().output

    def prompt(self, request):
        ids = self.sample(request).request.tokens
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def reply(self, said, request=None, **options):
        """The result of a model that says this text, or these tokens, and then ends."""
        tokens = self.tokens(said) if isinstance(said, str) else said
        output = self.sample(request, **options).output if request or options else self.output()
        return play(output, [*tokens, EOS], [1])[0]


def play(output, tokens, sizes):
    """Feeds rounds of these sizes in turn. Returns the result and the deltas' events, merged."""
    deltas = []
    rest = iter(tokens)
    for size in itertools.cycle(sizes):
        output.extend(list(itertools.islice(rest, size)))
        deltas.append(output.take_delta(0))
        if result := deltas[-1].result:
            assert "".join(delta.text for delta in deltas) == result.text
            assert "".join(delta.reasoning or "" for delta in deltas) == (result.reasoning or "")
            return result, merged(event for delta in deltas for event in delta.events)


def parsed_calls(result):
    assert all(call.complete for call in result.tool_calls)
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


family = functools.cache(Family)
