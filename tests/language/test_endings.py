"""What a fit teaches is what generation meets, and where it stops: here and in transformers."""

import dataclasses
import json

import numpy as np
import pytest

import hierflow as hf
from hierflow.language import Decoding, generate, generate_batch, pack
from tests.language.helpers import END, TEMPLATE, write_checkpoint

START = 256
GATES = hf.Controller(["0.attention.output"], [0], [0.5])


def checkpoint(folder, generation=None, template=TEMPLATE, **config):
    """The tiny Llama. Its turns end with END, and its config may name another end token."""
    write_checkpoint(folder, "llama", **config)
    settings = {"eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return hf.language.load(folder)


def taught(model, row, **options):
    batch = pack(model, [row], end_token=True, **options)[0]
    return batch.targets[batch.supervised].tolist()


@pytest.mark.parametrize(
    "config, generation, after_pair, after_chat",
    [
        (END, None, [END], [END]),
        (START, None, [START], [END, START]),
        (END, {"eos_token_id": [START]}, [START], [END, START]),
        (START, {"eos_token_id": [START, END]}, [END], [END]),
        (None, None, [END], [END]),
    ],
)
def test_an_answer_ends_with_a_token_at_which_the_checkpoint_stops(
    config, generation, after_pair, after_chat, tmp_path
):
    model = checkpoint(tmp_path / "base", generation, eos_token_id=config)
    assert taught(model, ("Q", "A")) == [ord("A"), *after_pair]
    assert taught(model, ("Q", "A"), chat=True) == [ord("A"), *after_chat]
    hf.language.export_merged(model, GATES, tmp_path / "merged")
    exported = json.loads((tmp_path / "merged/generation_config.json").read_text())
    assert set(exported["eos_token_id"]) >= {*after_pair, *after_chat}


def test_a_chat_without_a_template_gets_an_end_token(gpt2):
    with pytest.warns(UserWarning, match="no chat template"):
        assert taught(gpt2, ("Q", "Yes"), chat=True) == [*b" Yes\n", END]


def test_generation_stops_at_a_turns_end_that_no_file_names(tmp_path, monkeypatch):
    turn = "{{ m.role + ':' }}{% generation %}{{ m.content + '<|start|>\n' }}{% endgeneration %}"
    asking = "{% if add_generation_prompt %}assistant:{% endif %}"
    model = checkpoint(tmp_path, template=f"{{% for m in messages %}}{turn}{{% endfor %}}{asking}")
    assert taught(model, ("Q", "A"), chat=True)[-3:] == [ord("A"), START, END]
    written = iter([ord("A"), START, END])
    monkeypatch.setattr(Decoding, "sampler", lambda self, key: lambda logits: next(written))
    assert generate(model, "Q", chat=True).text == "A"


@pytest.mark.parametrize("header", ["assistant: ", "assistant: <think>"])
def test_a_taught_reply_follows_the_tokens_that_generation_starts_from(header, tmp_path):
    """The tokenizer merges ` a`, and the second template opens a block that no reply has."""
    turns = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    asking = f"{{% if add_generation_prompt %}}{header}{{% endif %}}"
    model = checkpoint(tmp_path, template=turns + asking)
    batch = pack(model, [("Q", "ay")], chat=True, end_token=True)[0]
    question = [{"role": "user", "content": "Q"}]
    asked = model.tokenizer.backend.apply_chat_template(question, add_generation_prompt=True)
    assert batch.tokens[batch.real].tolist() == [*asked["input_ids"], *b"ay"]
    assert batch.targets[batch.supervised].tolist() == [*b"ay", END]


def test_a_completion_that_merges_with_a_line_break_gains_no_space(gpt2):
    import tokenizers
    import transformers

    pieces = ["▁", "\n", "\n\n", *"Tide:hg0"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("\n", "\n")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    loaded = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    model = dataclasses.replace(gpt2, tokenizer=dataclasses.replace(gpt2.tokenizer, loaded=loaded))
    batch = pack(model, [("Tide:\n", "\nhigh")])[0]
    assert "".join(pieces[token] for token in batch.targets[batch.supervised]) == "\nhigh"


def test_a_row_gives_generation_its_variables_and_its_named_template(tmp_path, monkeypatch):
    templates = {"default": "{{ mood }}" + TEMPLATE, "tool_use": "{{ tools | length }}" + TEMPLATE}
    model = checkpoint(
        tmp_path, template=[{"name": n, "template": t} for n, t in templates.items()]
    )
    question, seen = [{"role": "user", "content": "Q"}], []

    def watch(self, logits, before):
        seen.append(before)
        return logits

    monkeypatch.setattr(type(model.penalties), "apply", watch)
    for variables in ({"mood": "calm"}, {"tools": [{"name": "add"}]}, {"tools": []}):
        row = {"messages": question, "completion": "A", "chat_template_kwargs": variables}
        generate_batch(model, [row], decoding=Decoding(1))
        batch = pack(model, [row])[0]
        expected = model.tokenizer.backend.apply_chat_template(
            question, add_generation_prompt=True, **variables
        )
        assert seen.pop() == expected["input_ids"] == batch.tokens[batch.real].tolist()[:-1]


PENALTIES = {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "suppress_tokens": [3, 5]}


@pytest.mark.parametrize("name", PENALTIES)
def test_both_exports_write_the_same_greedy_text_under_a_penalty(name, tmp_path):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    load = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained
    plain = generate(checkpoint(tmp_path / "plain"), [9, 8, 7], GATES, max_tokens=12).token_ids
    value = list(plain[:1]) if name == "suppress_tokens" else PENALTIES[name]
    model = checkpoint(tmp_path / "base", {name: value, "eos_token_id": END, "do_sample": True})
    expected = generate(model, [9, 8, 7], GATES, max_tokens=12).token_ids
    hf.language.export_merged(model, GATES, tmp_path / "merged")
    with pytest.warns(UserWarning, match="give `generate` do_sample=False"):
        hf.language.export_peft(model, GATES, tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    for export, options in ((load(tmp_path / "merged"), {}), (adapted, {"do_sample": False})):
        written = export.generate(input_ids=torch.tensor([[9, 8, 7]]), max_new_tokens=12, **options)
        assert tuple(written[0, 3:].tolist()) == expected != plain


def test_exact_match_is_what_generation_writes_under_a_penalty(tmp_path):
    ascii_only = {"suppress_tokens": [*range(33), *range(97, 264)]}
    plain, model = (
        checkpoint(tmp_path / str(penalty), ascii_only | {"repetition_penalty": penalty})
        for penalty in (1.0, 3.0)
    )
    prompts = list("ABCDEFGH")
    before, after = (
        [own.text for own in generate_batch(which, prompts, decoding=Decoding(4))]
        for which in (plain, model)
    )
    same = np.mean([old == new for old, new in zip(before, after)])
    assert hf.language.evaluate(model, list(zip(prompts, after))).exact_match == 1
    assert hf.language.evaluate(model, list(zip(prompts, before))).exact_match == same < 1
