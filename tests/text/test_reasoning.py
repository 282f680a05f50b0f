"""A thought is told from the answer by token id."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import tokenizers

from specjax import SamplingParams, cli, load_tokenizer
from specjax.engine.inputs import Preparation
from specjax.flags import flag
from specjax.text.grammar.masks import Grammars
from tests.support.engines import EOS, SMALL, TINY, thinking_copy, tiny_engine

OPEN, CLOSE, BREAK_AND_WORD, TURN = 300, 301, 302, 2
CONFIG = SimpleNamespace(vocab_size=320, eos_token_ids=(EOS,))


@pytest.fixture(scope="module", params=[False, True], ids=["plain marks", "special marks"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("marks")
    shutil.copy(TINY / "config.json", folder)
    built = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
    (built.add_special_tokens if request.param else built.add_tokens)(["<think>", "</think>"])
    built.add_tokens(["\nword"])
    built.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


def spelled(parts):
    """Text is spelled in ordinary tokens, whatever it says."""
    plain = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
    return [t for x in parts for t in (plain.encode(x).ids if isinstance(x, str) else [x])]


def said(tokenizer, prompt, script, **options):
    """The result of a model that says `script`, which is the same in rounds of any length."""
    params = SamplingParams(**{"separate_reasoning": True, "seed": 0} | options)
    tokens, results = spelled([*script, EOS]), []
    for size in (1, 3, len(tokens)):
        preparation = Preparation(CONFIG, tokenizer, Grammars(tokenizer, CONFIG), 256, 256)
        (sample,) = preparation.samples([spelled(prompt)], params, None)
        output = sample.output
        deltas = []
        while not output.finish_reason:
            start = len(deltas) * size
            output.extend(tokens[start : start + size])
            deltas.append(output.take_delta(0))
        result = deltas[-1].result
        assert "".join(delta.text for delta in deltas) == result.text
        if result.reasoning is None:
            assert {delta.reasoning for delta in deltas} == {None}
        else:
            assert "".join(delta.reasoning for delta in deltas) == result.reasoning
        results.append(result)
    assert results == [results[0]] * 3
    return results[0]


@pytest.mark.parametrize(
    ("prompt", "script", "reasoning", "text"),
    [
        (["hi"], [OPEN, "\nhm\n", CLOSE, "\n\nyes\n"], "hm\n", "yes\n"),
        (["hi"], [" \n", OPEN, "hm", CLOSE, " yes"], "hm", " yes"),
        (["hi"], [OPEN, BREAK_AND_WORD, CLOSE, "\n", BREAK_AND_WORD], "word", "word"),
        (["hi"], [OPEN, "a </think> b", CLOSE, "c"], "a </think> b", "c"),
        (["hi"], ["<think>a</think>b"], "", "<think>a</think>b"),
        (["hi"], ["\n\nyes"], "", "\n\nyes"),
        (["hi"], ["\n "], "", "\n "),
        (["hi"], [OPEN, "é😀"], "é😀", ""),
        (["hi"], [OPEN, spelled(["é"])[0], CLOSE, "a"], "\ufffd", "a"),
        (["hi", OPEN, "\n"], ["\nhm", CLOSE, "\nyes"], "hm", "yes"),
        (["hi", OPEN, "\nSo far"], ["\n\nso good", CLOSE, "yes"], "\n\nso good", "yes"),
        ([OPEN, "cut short", TURN, "hi"], ["yes"], "", "yes"),
        (["hi", OPEN, CLOSE, "\n\n"], ["\nyes"], None, "\nyes"),
    ],
)
def test_only_the_marks_own_ids_open_and_close_a_thought(
    tokenizer, prompt, script, reasoning, text
):
    result = said(tokenizer, prompt, script)
    assert (result.reasoning, result.text) == (reasoning, text)
    assert result.token_ids == spelled([*script, EOS])


def test_a_mark_after_the_answer_has_begun_opens_nothing(tokenizer):
    result = said(tokenizer, ["hi"], ["a", OPEN, "b", CLOSE, "c"])
    assert (result.reasoning, re.sub("</?think>", "", result.text)) == ("", "abc")


@pytest.mark.parametrize(
    ("stop", "script", "reasoning", "text", "matched"),
    [
        ("Question:", [OPEN, "Question: x", CLOSE, "4 Question: y"], "Question: x", "4 ", None),
        ("\n", ["\n", OPEN, "\na\nb", CLOSE, "\n\n4\n5"], "a\nb", "4", None),
        ("\n", [OPEN, CLOSE, BREAK_AND_WORD, BREAK_AND_WORD], "", "word", None),
        ("\n", [" \n", "no thought"], "", " ", None),
        ("ab", [OPEN, "a", CLOSE, "b ab"], "a", "b ", None),
        ("<|turn|>", [OPEN, "a", TURN, "b", CLOSE, "c", TURN, "d"], "ab", "c", TURN),
        ("</think>", [OPEN, "a </think> b", CLOSE, "c"], "a </think> b", "", None),
    ],
)
def test_stop_strings_apply_to_the_answer(tokenizer, stop, script, reasoning, text, matched):
    result = said(tokenizer, ["hi"], script, stop=stop)
    assert (result.reasoning, result.text) == (reasoning, text)
    assert (result.finish_reason, result.matched_stop) == ("stop", matched or stop)


@pytest.mark.parametrize("most", [3, 9], ids=["at the length", "at the end of sequence"])
def test_a_stop_string_in_a_blank_answer_is_reported(tokenizer, most):
    result = said(tokenizer, ["hi"], [" ", *"\n" * 4], stop="\n", max_new_tokens=most)
    assert (result.text, result.finish_reason, result.matched_stop) == (" ", "stop", "\n")


def test_without_the_split_a_stop_string_applies_to_everything(tokenizer):
    result = said(tokenizer, ["hi", OPEN], ["a b", CLOSE, "c"], stop="b", separate_reasoning=False)
    assert (result.reasoning, result.text) == (None, "a ")


@pytest.mark.parametrize("separate", [False, True])
def test_special_tokens_can_be_kept(tokenizer, separate):
    options = {"skip_special_tokens": False, "separate_reasoning": separate}
    assert said(tokenizer, ["hi"], ["a", TURN, "b"], **options).text == "a<|turn|>b"


def test_a_thoughts_tokens_are_counted_with_its_marks(tokenizer):
    assert said(tokenizer, ["hi"], [OPEN, "1", "2", CLOSE, "3"]).reasoning_tokens == 4
    assert said(tokenizer, ["hi", OPEN], ["1", CLOSE, "3"]).reasoning_tokens == 2
    assert said(tokenizer, ["hi"], ["3"]).reasoning_tokens == 0


def test_a_grammar_that_allows_no_thought_gives_an_answer(tokenizer):
    result = said(tokenizer, ["hi", OPEN], ["42"], regex="42")
    assert (result.reasoning, result.text) == (None, "42")


def test_the_engine_and_the_command_split_a_thought_off_before_a_grammar(tmp_path, capsys):
    folder = thinking_copy(tmp_path)
    options = {"speculative_algorithm": "NONE", "max_total_tokens": 128}
    bias = {OPEN: 20, CLOSE: 5}
    params = SamplingParams(
        max_new_tokens=90,
        seed=3,
        regex="[0-9]{3}",
        logit_bias=bias,
        allow_thinking=True,
        separate_reasoning=True,
    )
    with tiny_engine(folder, **options) as engine:
        (result,) = engine.generate([[5, 6]], params)
        thought = engine.tokenizer.decode(result.token_ids[1 : result.token_ids.index(CLOSE)])
    assert result.reasoning == thought.lstrip("\n") != ""
    assert re.fullmatch("[0-9]{3}", result.text)

    words = "generate --token-ids 5 6 --seed 3 --max-new-tokens 90 --regex [0-9]{3}"
    words += " --allow-thinking --separate-reasoning --disable-adaptive-width"
    flags = [f"{flag(k)}={v}" for k, v in (SMALL | options).items() if v is not True]
    assert not cli.main(
        [*words.split(), *flags, f"--model={folder}", "--logit-bias", json.dumps(bias)]
    )
    printed = capsys.readouterr()
    assert printed.out == result.text + "\n"
    assert result.reasoning in printed.err
