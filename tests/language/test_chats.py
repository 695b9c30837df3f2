"""A chat's ids and supervised tokens are those of transformers, under templates of each structure.

Each template is written once with `[[` and `]]` around what the assistant says. With generation
tags in their place transformers gives the mask, which hierflow must find without them.
"""

import dataclasses
import json

import numpy as np
import pytest

import hierflow as hf
from hierflow.language import pack
from tests.language.helpers import END, tokenizer_definition, write_checkpoint

HEADER = "<|start|>{{ m.role }}\n"
ASK = "{% if add_generation_prompt %}<|start|>assistant\nPREFILL{% endif %}"
PLAIN_ASK = ASK.replace("PREFILL", "")


def template(reply="[[{{ m.content }}<|end|>]]", ending=PLAIN_ASK, gap="\n"):
    turn = f"{{% if m.role == 'assistant' %}}{reply}{{% else %}}{{{{ m.content }}}}<|end|>"
    body = f"{HEADER}{turn}{{% endif %}}{{{{ {gap!r} }}}}"
    return f"{{% for m in messages %}}{body}{{% endfor %}}{ending}"


TEMPLATES = {
    "growing": template(),
    "trimming": template("[[{{ m.content | trim }}<|end|>]]", gap=""),
    "thinking in the last reply only": template(
        "[[{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}<|end|>]]"
    ),
    "thinking in every reply": template(
        "[[{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}<|end|>]]"
    ),
    "a prefilled think block": template(ending=ASK.replace("PREFILL", "<think>")),
    "a header at the end": template(ending="{{ '<|start|>assistant\n' }}", gap=""),
    "a token that ends the document": template(
        ending="{% if add_generation_prompt %}<|start|>assistant\n{% else %}<doc>{% endif %}"
    ),
    "no generation prompt": template(ending=""),
    "the system turn in the last question": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
        "{% if loop.last %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
        "{% else %}[[ {{ m.content }}<|end|>]]{% endif %}{% endfor %}"
    ),
}
CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "ab"},
    {"role": "assistant", "content": "ab", "reasoning_content": "r1"},
    {"role": "user", "content": "é"},
    {"role": "assistant", "content": "<b> é ", "reasoning_content": "r2"},
]


def with_template(model, text, tagged=False):
    marks = ("{% generation %}", "{% endgeneration %}") if tagged else ("", "")
    text = text.replace("[[", marks[0]).replace("]]", marks[1])
    return dataclasses.replace(
        model, tokenizer=dataclasses.replace(model.tokenizer, chat_template=text)
    )


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("chat"), "llama", max_position_embeddings=256)
    return hf.language.load(folder)


def texts(model, rows, **options):
    """What the model reads, and what it is asked to predict."""
    batch, _ = pack(model, rows, **options)
    decode = model.tokenizer.decode
    return decode(batch.tokens[batch.real]), decode(batch.targets[batch.supervised])


def assert_same_as_transformers(model, tagged_template, messages):
    expected = model.tokenizer.backend.apply_chat_template(
        messages, chat_template=tagged_template, return_assistant_tokens_mask=True
    )
    ids, wanted = np.array(expected["input_ids"]), np.flatnonzero(expected["assistant_masks"])
    batch, _ = pack(model, [{"messages": messages}])
    assert batch.tokens[batch.real].tolist() == ids[: wanted[-1]].tolist()
    assert (batch.places[batch.supervised] + 1).tolist() == wanted.tolist()
    assert batch.targets[batch.supervised].tolist() == ids[wanted].tolist()


@pytest.mark.filterwarnings("ignore:.*written by the chat template without")
@pytest.mark.parametrize("tagged", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_spans_equal_those_of_transformers(name, tagged, roomy):
    reference = with_template(roomy, TEMPLATES[name], tagged=True).tokenizer.chat_template
    assert_same_as_transformers(with_template(roomy, TEMPLATES[name], tagged), reference, CHAT)


@pytest.mark.download
def test_smollm2_has_the_ids_and_spans_of_transformers(key):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        source = hf.language.network.hub.find_source(name, None)
    except OSError as error:
        pytest.skip(str(error))
    config = hf.language.DecoderConfig(49152, 2, 1, 1)
    decoder = hf.language.Decoder(config, key=key)
    tokenizer = hf.language.network.tokenizer.read_tokenizer(source)
    whole = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    body = "{{ message['content'] + '<|im_end|>' }}"
    tagged = tokenizer.chat_template.replace(
        whole,
        "{{ '<|im_start|>' + message['role'] + '\n' }}{% if message['role'] == 'assistant' %}"
        f"{{% generation %}}{body}{{% endgeneration %}}{{% else %}}{body}{{% endif %}}"
        "{{ '\n' }}",
    )
    for replies in (
        ["Yes, at 10.", "No."],
        ["\nA break first", "  🚢 spaces  "],
        ["Q", "assistant"],
    ):
        turns = zip(["user", "assistant"] * 2, ["Q", replies[0], "And then?", replies[1]])
        messages = [{"role": role, "content": content} for role, content in turns]
        assert_same_as_transformers(hf.language.LanguageModel(decoder, tokenizer), tagged, messages)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


FIRST, SECOND = [turn("user", "Q"), turn("assistant", "A")], [turn("user", "R")]
LAST = [turn("assistant", "B")]


@pytest.mark.parametrize("tagged", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [FIRST[0], turn("assistant", "A", weight=0), *SECOND, *LAST]},
        {"messages": [FIRST[0], turn("assistant", "A", train=False), *SECOND, *LAST]},
        {"prompt": FIRST + SECOND, "completion": LAST},
        {"prompt": FIRST + SECOND, "completion": "B"},
        {"messages": FIRST + SECOND, "response": "B"},
        {"history": [["Q", "A"]], "instruction": "R", "output": "B"},
    ],
)
def test_an_earlier_reply_can_be_context_only(row, tagged, roomy):
    read, supervised = texts(with_template(roomy, TEMPLATES["growing"], tagged), [row])
    assert read == roomy.tokenizer.render(FIRST + SECOND, reply=True) + "B"
    assert supervised == "B<|end|>"


def test_a_system_column_is_a_turn_in_a_chat_and_an_opening_otherwise(roomy):
    row = {"system": "S", "prompt": "Q", "completion": "A"}
    expected = roomy.tokenizer.render([turn("system", "S"), FIRST[0]], reply=True) + "A"
    assert texts(roomy, [row], chat=True)[0] == expected
    assert texts(roomy, [{"system": "S", "messages": FIRST}])[0] == expected
    assert texts(roomy, [row]) == ("S\n\nQ", "A")


def test_tools_reach_the_template_and_are_otherwise_none(roomy, tmp_path):
    opening = "{% if tools is not none %}{{ tools | tojson }}{% endif %}"
    model = with_template(roomy, opening + TEMPLATES["growing"])
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": FIRST, "tools": [{"most": 2}]}))
    assert texts(model, tmp_path / "a.jsonl")[0].startswith('[{"most": 2}]<|start|>')
    assert texts(model, [{"messages": FIRST}])[0].startswith("<|start|>")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}, {"content": "So:"}])
def test_a_turn_with_tool_calls_is_supervised_and_the_tools_answer_is_not(content, roomy):
    calls = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
    text = template("[[{{ m.content }}" + calls + "<|end|>]]")
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1.5}}}
    asks = {"role": "assistant", **content, "tool_calls": [call]}
    reference = with_template(roomy, text, tagged=True).tokenizer.chat_template
    for messages in ([FIRST[0], asks], [FIRST[0], asks, turn("tool", "3"), *LAST]):
        assert_same_as_transformers(with_template(roomy, text), reference, messages)


def test_what_a_template_leaves_out_is_reported(roomy):
    with pytest.warns(UserWarning, match="without text in the 'reasoning_content'"):
        pack(roomy, [{"messages": CHAT}])
    with pytest.warns(UserWarning, match="without 'tools'"):
        pack(roomy, [{"messages": FIRST, "tools": [{"name": "add"}]}])


def test_an_end_token_follows_a_plain_pair_once(roomy, key):
    assert texts(roomy, [("Q", "A"), ("R", "B<|end|>")], end_token=True)[1] == "A<|end|>B<|end|>"
    with pytest.raises(ValueError, match="no end token"):
        pack(hf.language.toy_model(key), [("Q", "A")], end_token=True)


def test_the_tokenizers_side_files_and_its_end_token_are_read(tmp_path):
    folder = write_checkpoint(tmp_path, eos_token_id=256)
    added = {"260": {"content": "<x>", "special": True}}
    settings = {"eos_token": "<|end|>", "add_prefix_space": True, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = hf.language.load(folder).tokenizer
    assert tokenizer.encode("x<x>") == [32, 120, 260] and tokenizer.stop_ids == (END, 256)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_definition())[:-9])
    with pytest.raises(ValueError, match="tokenizer in .* cannot be read"):
        hf.language.load(folder).tokenizer.encode("x")
