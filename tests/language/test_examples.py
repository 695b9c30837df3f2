"""Example files, as people save them."""

import json

import pytest

import hierflow as hf
from hierflow.language import Example, read_examples

PAIRS = [("Agent, é:", "007"), ('Say "hi"\nnow', "NA"), ("", " 1.50")]
CSV = 'prompt,completion\n"Agent, é:",007\n"Say ""hi""\nnow",NA\n, 1.50\n'
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples(tmp_path / name, **options)


def separated(mark):
    return CSV.replace(",", mark).replace(f"Agent{mark}", "Agent,")


FILES = {
    "plain.csv": CSV,
    "semicolons.csv": "sep=;\n" + separated(";"),
    "tabs.tsv": separated("\t"),
    "tabs_misnamed.CSV": separated("\t"),
    "bars.txt": separated("|"),
    "padded.csv": separated(", "),
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CSV.replace("\n", "\r").replace("é", "e\u0301"),
    "titled.csv": "My examples, v2\n\n" + CSV.replace("prompt,completion", "Prompt ,COMPLETION,"),
    "blank.csv": CSV.replace("007\n", "007\n\n  \n,\n") + ",\n\n",
    "aliases.csv": CSV.replace("prompt,completion", "Question,Answer"),
    "plain.jsonl": JSONL,
    "blank.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"prompt"', '"Prompt"'),
    "commas.jsonl": JSONL.replace("}\n", ",},\n"),
    "escaped.jsonl": JSONL.replace("é", "\\u00e9"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "array.json": "```json\n// examples\n" + json.dumps(ROWS, indent=1)[:-1] + ",]\n```\n",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS, "name": "x"}),
    **{
        f"{encoding}.{suffix}": text.encode(encoding)
        for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")
        for suffix, text in (("csv", CSV), ("jsonl", JSONL))
    },
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_text(name, tmp_path):
    assert [(e.prompt, e.completion) for e in read(tmp_path, name, FILES[name])] == PAIRS


def test_json_numbers_keep_their_spelling(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"prompt": 1.50, "completion": 1e3}') == [
        Example("1.50", "1e3")
    ]


def test_invisible_characters_are_kept_and_reported(tmp_path):
    with pytest.warns(UserWarning, match="line 2, holds a no-break space"):
        assert read(tmp_path, "a.txt", "a b\na\xa0b")[1].completion == "a\xa0b"


def test_unquoted_tsv_keeps_its_quotes(tmp_path):
    examples = read(tmp_path, "a.tsv", 'prompt\tcompletion\n"No" she said\t6" nail\n')
    assert examples == [Example('"No" she said', '6" nail')]


def test_legacy_encodings_are_reported_or_asked_for(tmp_path):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(tmp_path, "a.csv", CSV.encode("cp1252"))[0].prompt == PAIRS[0][0]
    russian = "text\nпаром идёт\n".encode("cp1251")
    with pytest.raises(ValueError, match="line 2.*name its encoding"):
        read(tmp_path, "b.csv", russian)
    assert read(tmp_path, "b.csv", russian, encoding="cp1251") == [Example("", "паром идёт")]


def test_texts_chats_and_instructions(tmp_path):
    turns = (("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"))
    messages = [{"role": role, "content": content} for role, content in turns]
    names = dict(zip(("system", "human", "gpt"), (content for _, content in turns)))
    rows = [
        {"messages": [*messages, {"role": "user", "content": "Unanswered"}]},
        {"conversations": [{"from": role, "value": text} for role, text in names.items()]},
        {"prompt": messages[:2], "completion": messages[2:]},
        {"text": "One, two"},
        {"instruction": "Add", "input": "1 2", "output": "3"},
    ]
    chat, text = Example("Be brief.\nHi", "Hello", turns), Example("", "One, two")
    expected = [chat, chat, chat, text, Example("Add\n\n1 2", "3")]
    assert read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))) == expected
    assert read(
        tmp_path, "a.csv", 'messages\n"' + json.dumps(messages).replace('"', '""') + '"'
    ) == [chat]
    assert read(tmp_path, "b.csv", "Text\nOne, two\n") == [text]
    assert read(tmp_path, "a.txt", "\nOne, two\n\n") == [text]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", CSV + "a,b,c\n", "line 6: it has 3 cells"),
        ("a.csv", CSV + "a\n", "line 6: a row must have"),
        ("a.csv", CSV + "a,\n", "line 6: 'completion' is empty"),
        ("a.csv", CSV + '"a,b\nc,d\n', "line 6: a quoted cell is not closed"),
        ("a.csv", "\nx,y\n1,2\n", "line 2: a header must name"),
        ("a.csv", "prompt,Prompt,completion\na,b,c\n", "two fields named 'prompt'"),
        ("a.csv", "prompt,answer,output\na,b,c\n", "both 'output' and 'answer'"),
        ("a.csv", "prompt,completion\n", "no examples"),
        ("a.csv", b"PK\x03\x04...", "spreadsheet"),
        ("a.jsonl", "", "no examples"),
        ("a.jsonl", JSONL + '\n{"prompt": "a"\n' + JSONL, "line 5: this is not valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "a", "completion": null}', "line 4: .* it is null"),
        ("a.jsonl", JSONL + '{"text": "a", "text": "b"}', "line 4: .*'text' appears twice"),
        ("a.jsonl", JSONL + '{"text": "\\ud83d"}', "line 4: .*surrogate"),
        ("a.jsonl", JSONL + "7\n", "line 4: a row must be an object"),
        ("a.jsonl", '["a", "b"]\n["c", "d"]', "line 2: 'messages' must be"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "no assistant reply"),
        ("a.jsonl", '{"messages": [{"role": "asistant", "content": "a"}]}', "'asistant'"),
        ("a.json", json.dumps([*ROWS, {"prompt": "a"}], indent=1), "line 14: a row must have"),
        ("a.json", json.dumps(ROWS)[:-1], "never closed"),
    ],
)
def test_a_bad_row_is_named_by_its_line(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_a_split_is_disjoint_even_with_copies(key):
    examples = hf.language.sample_examples()
    rest, aside = hf.language.split_examples(examples * 2, 5, key=key)
    assert len(aside) == 5 and len(rest) == 2 * (len(examples) - 5)
    assert not set(rest) & set(aside)
