"""Example files, as people save them."""

import json
import time

import pytest

import hierflow as hf
from hierflow.language import Example, read_examples
from hierflow.language.text.examples import as_examples, read_prompts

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
    with pytest.warns(UserWarning, match="line 2 holds a no-break space"):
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
        ("a.csv", "id,text,target\n1,a,b\n", "Rename 'text' to 'prompt'"),
        ("a.txt", "é à then\n".encode() + b"\xe9tat", "line 1: .*neither UTF-8 nor Western"),
        ("a.jsonl", '{"messages": [{"from": "gpt", "value": "a", "weight": 0.5}]}', "0 or 1"),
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


@pytest.mark.parametrize(
    "text",
    [
        "Un café, please.",
        "text\néa\n",
        "ÀÉ ÕÜ ½ ± § ©\n",
        "L’été à Noël, ça coûte 5 €.\n",
        "abc\n" * 3000 + "é\n",
    ],
    ids=range(5),
)
@pytest.mark.filterwarnings("ignore:.*(Windows-1252|taken for a header)")
def test_short_and_unusual_texts_read_alike_in_each_encoding(text, tmp_path):
    expected = [line.strip() for line in text.removeprefix("text\n").splitlines()]
    for encoding in ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        assert [e.completion for e in read(tmp_path, "a.txt", text.encode(encoding))] == expected


@pytest.mark.parametrize(
    "line", ["Text", "Text, call or write to us.", "Question, answer, repeat.", "Messages"]
)
def test_a_line_of_prose_is_no_header(line, tmp_path):
    lines = ["The ferry is late.", line, "If it rains, we stay."]
    assert [e.completion for e in read(tmp_path, "a.txt", "\n".join(lines))] == lines
    with pytest.warns(UserWarning, match="1 line.* above the header on line 2"):
        assert len(read(tmp_path, "a.csv", f"{line.replace('answer', 'ask')}\n{CSV}")) == 3


def test_an_open_quote_in_unquoted_tsv_swallows_no_row(tmp_path):
    with pytest.warns(UserWarning, match="kept as text"):
        examples = read(tmp_path, "a.tsv", 'prompt\tcompletion\na\t"To be\nb\t5"\n')
    assert examples == [Example("a", '"To be'), Example("b", '5"')]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "row, prompt",
    [
        ({"instruction": "Sum up.", "context": "Late.", "category": "x"}, "Sum up.\n\nLate."),
        ({"prompt": "Translate.", "input": "a", "id": 7}, "Translate.\n\na"),
        ({"question": "Who?", "context": ["One.", "Two."]}, "One.\n\nTwo.\n\nWho?"),
        ({"instruction": "Add", "input": "1 2", "prompt": "## Add: 1 2"}, "## Add: 1 2"),
        ({"prompt": []}, ""),
        ({"instruction": "Add", "input": "", "text": "## Add ## ok"}, "Add"),
    ],
)
def test_every_part_of_a_prompt_is_kept(row, prompt, tmp_path):
    assert read(tmp_path, "a.jsonl", json.dumps({**row, "output": "ok"})) == [Example(prompt, "ok")]


def test_a_field_that_is_not_used_is_named(tmp_path):
    with pytest.warns(UserWarning, match=r"'hint' is not given to the model \(line 3\)"):
        read(tmp_path, "a.csv", "prompt,hint,completion\na,,b\nc,Think.,d\n")


def test_a_file_of_prompts_needs_no_completions_but_has_no_empty_prompt(tmp_path):
    (file := tmp_path / "prompts.csv").write_text("id,prompt\n1,Tide?\n")
    assert [example.prompt for example in read_prompts(file)] == ["Tide?"]
    file.write_text("id,prompt\n1,Tide?\n2,\n")
    with pytest.raises(ValueError, match="line 3: the prompt is empty"):
        read_prompts(file)


def test_columns_are_read_as_rows(tmp_path):
    columns, expected = {"prompt": ["a", "b"], "completion": ("x", "y")}, ["ax", "by"]
    indexed = {name: dict(enumerate(cells)) for name, cells in columns.items()}
    saved = [read(tmp_path, "a.json", json.dumps(table)) for table in (columns, indexed)]
    for examples in (as_examples(columns), *saved):
        assert [e.prompt + e.completion for e in examples] == expected
    assert as_examples({"prompt": "a", "completion": "x"}) == [Example("a", "x")]
    with pytest.raises(ValueError, match="'prompt' has 2, 'completion' has 1"):
        as_examples({**columns, "completion": ["x"]})


def test_a_line_cut_inside_a_long_text_is_refused_in_linear_time(tmp_path):
    start = time.process_time()
    with pytest.raises(ValueError, match="line 1: this is not valid JSON"):
        read(tmp_path, "a.jsonl", json.dumps({"text": 'He said "no", ] ' * 20_000})[:-9])
    assert time.process_time() - start < 2


def test_a_split_is_disjoint_even_with_copies(key):
    examples = hf.language.sample_examples()
    respaced = [Example(own.prompt + " ", own.completion.strip()) for own in examples]
    with pytest.warns(UserWarning, match="5 copies"):
        rest, aside = hf.language.split_examples(examples + respaced, 5, key=key)
    assert len(aside) == 5 and len(rest) == 2 * (len(examples) - 5)
    assert not set(rest) & set(aside)


@pytest.mark.parametrize(
    "answer",
    [
        '{"item": "café", "price": 1.50, "tags": [], "colour": null}',
        '[{"from": "Oslo", "value": 3}, {"role": "cook"}]',
        '["a", true]',
    ],
)
def test_an_answer_that_is_an_object_or_a_list_is_its_json_text(tmp_path, answer):
    row = f'{{"instruction": "Order", "output": {answer}}}'
    columns = f'{{"prompt": ["Order", "Order"], "completion": [{answer}, {answer}]}}'
    for text in (f"[{row}, {row}]", columns):
        assert read(tmp_path, "a.json", text) == [Example("Order", answer)] * 2


def test_a_reply_that_is_an_object_is_its_json_text_and_a_message_stays_a_turn():
    asked, reply = {"role": "user", "content": "Order"}, {"role": "assistant", "content": {"n": 2}}
    rows = [{"messages": [asked, reply]}, {"prompt": [asked], "completion": reply}]
    for example in as_examples(rows):
        assert example.messages == (("user", "Order"), ("assistant", '{"n": 2}'))
