"""Prompt files, in every format and as editors and spreadsheets save them."""

import json

import pytest

from specjax import InputError
from specjax.loading.prompt_file import read_prompts

FIRST, SECOND = 'Say "café", then stop; thanks', "007"
RECORDS = [{"Category": "a", "PROMPT": FIRST}, {"category": "b", " Question": SECOND}]
FILES = {
    "lines.txt": f"{FIRST}\n\n{SECOND}  \n",
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "misnamed.txt": "\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "strings.json": json.dumps({"version": 1, "prompts": [FIRST, SECOND]}),
    "columns.json": json.dumps({"Question": [FIRST, SECOND], "category": ["a", "b"], "tags": []}),
    "turns-as-prompt.jsonl": "\n".join(json.dumps({"prompt": [x, "?"]}) for x in (FIRST, SECOND)),
    "turns.jsonl": "\n".join(json.dumps({"turns": [x, "And?"]}) for x in (FIRST, SECOND)),
    "commas.csv": 'id,Prompt,category\n1,"Say ""café"", then stop; thanks",a\n,,\n2,007,b\n',
    "excel.csv": 'sep=;\nTitle\nPROMPT;Category;\n"Say ""café"", then stop; thanks";a;\n007;b;',
    "tabs.tsv": f"question\tcategory\n{FIRST}\ta\n{SECOND}\tb\n",
    "excel.txt": f"Question ID\tQuestion\tCategory\n1\t{FIRST}\ta\n2\t{SECOND}\tb\n",
    "notes.tsv": f"Exported\t2026-01-01\nRow no.\tText\n1\t{FIRST}\n2\t{SECOND}\n",
    "column.csv": f"prompt\n{FIRST}\n{SECOND}\n",
}


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
def test_every_format_and_encoding_reads_alike(tmp_path, name):
    categories = ["a", "b"] if "category" in FILES[name].lower() else [None, None]
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"):
        for ending in ("\n", "\r\n", "\r"):
            prompts = read(tmp_path, name, FILES[name].replace("\n", ending).encode(encoding))
            assert [prompt.content for prompt in prompts] == [FIRST, SECOND]
            assert [prompt.category for prompt in prompts] == categories


def test_a_conversation_ends_before_its_last_answer(tmp_path):
    turns = list(zip(["system", "user", "assistant", "user", "assistant"], "abcde", strict=True))
    messages = [{"role": role, "content": text} for role, text in turns]
    names = {"user": "Human", "assistant": "gpt"}
    shared = [{"From": names.get(role, role), "value": text} for role, text in turns]
    lines = {"messages": messages}, {"conversations": shared}, messages
    prompts = read(tmp_path, "chats.jsonl", "\n".join(map(json.dumps, lines)))
    assert [prompt.content for prompt in prompts] == [messages[:4]] * 3


def test_a_lone_record_is_not_taken_for_columns(tmp_path):
    chat = [{"role": "user", "content": "a"}]
    for name, record, content in (
        ("a.json", {"turns": ["a", "b"]}, "a"),
        ("a.jsonl", {"prompt": ["a", "b"]}, "a"),
        ("a.json", {"prompt": chat}, chat),
    ):
        assert [x.content for x in read(tmp_path, name, json.dumps(record))] == [content]


def test_text_that_only_resembles_another_format_stays_text(tmp_path):
    lines = ["[1, 2] is a list. Sort it.", "{name} is a field", "a\u2028b, text, c"]
    for text in ("\n".join(lines), lines[1], "Text, please, about cats", '["a"] or ["b"]?'):
        assert [x.content for x in read(tmp_path, "a.txt", text)] == text.split("\n")
    quoted = read(tmp_path, "a.csv", 'prompt,id\r\n"say ""x"" \r\n\r\n  y",1\r\n')
    assert quoted[0].content == 'say "x" \n\n  y'


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: is not valid"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: is not valid"),
        ("a.jsonl", '{"prompt": "a"}\n{"answer": "b"}', "line 2: has no prompt"),
        ("a.jsonl", '{"prompt": 5}', "line 1: prompt must be text"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": 5}]}', "line 1: a message's"),
        ("a.json", '["a", " "]', "entry 2: prompt is empty"),
        ("a.csv", 'prompt,category\n"a\nb",x\nc, d,x\n', "line 4: has 3 cells"),
        ("a.csv", 'prompt,category\na,x\n"b,x\nc,x\n', "line 3: has a stray or unclosed quote"),
        ("a.csv", "a,b\n1,2", "needs a header"),
        ("a.csv", "id,query,type\n1,Why?,question\n2,Sort it,code", "needs a header"),
        ("a.json", '{"prompt": ["a", "b"], "category": ["x"]}', "2 of prompt but 1 of category"),
        ("a.txt", "é\n".encode() + b"\xff", "line 2: is not Unicode"),
        ("a.txt", "\n \n", "has no prompts"),
    ],
)
def test_a_malformed_file_is_refused_by_its_line(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, data)
