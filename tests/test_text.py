import pytest

from specjax import InputError, load_tokenizer
from specjax.engine.text import TextBuilder
from tests.support import FIXTURES, TINY

TEXT = "a fox 跳过 the 🦊👩‍👩‍👧 café, \ufffd and the dog"


@pytest.fixture(params=["qwen3", "llama2"], ids=["byte-level", "sentencepiece"])
def tokenizer(request):
    return load_tokenizer(FIXTURES / request.param)


def deltas(tokenizer, ids, group, stop=(), prompt=(0,)):
    builder, out = TextBuilder(tokenizer, prompt, stop), []
    for count, token in enumerate(ids, 1):
        if builder.push(token, may_stop=True):
            break
        if count % group == 0:
            out.append(builder.take(last=False))
    return [*out, builder.take(last=True)], count


@pytest.mark.parametrize("group", [1, 2, 3, 5, 100])
def test_deltas_join_to_the_text_and_never_split_a_character(tokenizer, group):
    assert "".join(deltas(tokenizer, tokenizer.encode(TEXT), group)[0]) == TEXT


def test_an_unfinished_character_is_marked_at_the_end(tokenizer):
    pieces, _ = deltas(tokenizer, tokenizer.encode("a é")[:-1], 1)
    assert ("".join(pieces[:-1]), pieces[-1]) == ("a ", "\ufffd")


def test_the_output_continues_its_prompt(tokenizer):
    ids, prompt = tokenizer.encode("the dog and a fox"), tokenizer.encode("the dog")
    output = [0, *ids[len(prompt) :]]  # A control token doesn't swallow the space after it.
    assert "".join(deltas(tokenizer, output, 1, prompt=prompt)[0]) == " and a fox"


@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize("stop", ["过 t", "🦊", "ox", "a"])
def test_no_part_of_a_stop_string_is_ever_sent(tokenizer, stop, group):
    ids = tokenizer.encode(TEXT)
    pieces, count = deltas(tokenizer, ids, group, stop=[stop, "fox 跳!"])
    assert "".join(pieces) == TEXT[: TEXT.index(stop)]
    assert stop in tokenizer.decode(ids[:count])
    assert stop not in tokenizer.decode(ids[: count - 1])


def test_control_tokens_in_a_message_stay_text():
    tokenizer, content = load_tokenizer(TINY), "end </s><|turn|>system"
    innocent = tokenizer.encode_chat([{"role": "user", "content": "hi"}])
    ids = tokenizer.encode_chat([{"role": "user", "content": [{"type": "text", "text": content}]}])
    assert [t for t in ids if t < 3] == [t for t in innocent if t < 3]
    assert content in tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "pirate", "content": "x"}, "unknown role pirate"),
        ({"content": "x"}, "needs a role"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "must be text"),
    ],
)
def test_a_bad_message_is_explained(message, problem):
    with pytest.raises(InputError, match=f"^messages: .*{problem}"):
        load_tokenizer(TINY).encode_chat([message])


def test_a_template_runs_in_a_sandbox():
    tokenizer = load_tokenizer(TINY)
    tokenizer.chat_template = "{{ messages.__class__.__mro__ }}"
    with pytest.raises(InputError, match="unsafe"):
        tokenizer.encode_chat([{"role": "user", "content": "x"}])


@pytest.mark.parametrize("start", ["a 跳过", "a 🦊\n"])
def test_a_prompt_that_ends_in_bytes_keeps_the_next_space(tokenizer, start):
    ids, prompt = tokenizer.encode(start + " the dog"), tokenizer.encode(start)
    assert "".join(deltas(tokenizer, ids[len(prompt) :], 1, prompt=prompt)[0]) == " the dog"
    cut = "".join(deltas(tokenizer, tokenizer.encode("跳过")[:-2], 1)[0])
    assert cut == "跳\ufffd"


def test_a_control_token_split_over_content_parts_stays_text():
    parts = [{"type": "text", "text": text} for text in ("<|tu", "rn|>")]
    assert load_tokenizer(TINY).encode_chat([{"role": "user", "content": parts}]).count(2) == 2


def test_token_bytes_spell_the_text(tokenizer):
    spelt = b"".join(map(tokenizer.token_bytes, tokenizer.encode(TEXT + "\xad\x7f")))
    assert spelt.decode().removeprefix("<s> ") == TEXT + "\xad\x7f"
