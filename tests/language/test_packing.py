"""Which tokens are supervised, and that padding and packing change nothing."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import scipy.special

import hierflow as hf
from hierflow.language import LogitObservable, completion_loss, pack
from hierflow.language.gating.generation import _advance
from hierflow.language.network.layers import KeysAndValues
from tests.language.helpers import END, VOCABULARY, tokenizer_definition, write_checkpoint

PAIRS = [(f"{i}+{j}=", "x" * i + f"{i + j}.") for i in range(3) for j in (1, 7, 10, 500)]


def supervised_text(model, examples, **options):
    batch, _ = pack(model, examples, **options)
    return model.tokenizer.decode(batch.targets[batch.supervised])


def reference_logits(model, pairs, controller):
    """Each example alone, through the whole vocabulary. Here an id is a character's code."""
    rows = [np.asarray(model.logits(list((p + c).encode()), controller)) for p, c in pairs]
    logits = np.concatenate([row[len(p) - 1 : -1] for row, (p, _) in zip(rows, pairs)])
    return logits, np.array(list("".join(c for _, c in pairs).encode()))


def test_only_the_completion_is_supervised(gpt2):
    assert supervised_text(gpt2, [("one", " two"), ("xa", "b!"), ("x ", "a")]) == " twob!a"
    assert supervised_text(gpt2, ["plain"]) == "lain"


def test_a_pad_id_that_is_a_real_token_is_kept_and_supervised(llama):
    turns = [("user", "Q"), ("assistant", "A"), ("user", "R"), ("assistant", "B")]
    chat = {"messages": [{"role": role, "content": content} for role, content in turns]}
    batch, _ = pack(llama, [chat])
    assert dict(llama.tokenizer.special_tokens)["pad_token"] == "<|end|>"
    assert batch.targets[batch.supervised].tolist() == [ord("A"), END, ord("B"), END]
    whole = llama.tokenizer.encode(llama.tokenizer.render(chat["messages"]))
    assert batch.tokens[batch.real].tolist() == whole[:-2] and whole[:-2].count(END) == 3
    assert supervised_text(llama, [("Q", "A")], chat=True) == "A<|end|>"


def test_a_chat_without_a_template_is_written_plainly_with_a_warning(gpt2):
    with pytest.warns(UserWarning, match="no chat template"):
        assert supervised_text(gpt2, [("Q", "Yes")], chat=True) == " Yes\n"


def test_a_template_that_refuses_or_drops_turns_is_reported(llama):
    for template, message in [
        ("{{ raise_exception('No users.') }}", "QA.*No users"),
        ("{{ messages[-1].content }}", "writes turn . .* 0 times"),
    ]:
        tokenizer = dataclasses.replace(llama.tokenizer, chat_template=template)
        with pytest.raises(ValueError, match=message):
            pack(dataclasses.replace(llama, tokenizer=tokenizer), [("Q", "A")], chat=True)


def test_a_start_token_is_added_once_and_survives_truncation(tmp_path):
    start, text = {"SpecialToken": {"id": "<|start|>", "type_id": 0}}, {"id": "A", "type_id": 0}
    special = {"<|start|>": {"id": "<|start|>", "ids": [256], "tokens": ["<|start|>"]}}
    single = [start, {"Sequence": text}]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    processor = dict(type="TemplateProcessing", single=single, pair=pair, special_tokens=special)
    cutting = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    definition = tokenizer_definition() | {"post_processor": processor, "truncation": cutting}
    (write_checkpoint(tmp_path) / "tokenizer.json").write_text(json.dumps(definition))
    model = hf.language.load(tmp_path)
    assert supervised_text(model, ["plain", "<|start|>x"]) == "plainx"
    with pytest.warns(UserWarning, match="truncated"):
        batch, _ = pack(model, [("12345", "yz")], max_length=5)
    assert model.tokenizer.decode(batch.tokens[batch.real]) == "<|start|>45y"


def test_truncation_and_skipping_are_reported(gpt2):
    examples = [("0123456789", "yz"), ("01234567", "stuvwxyz"), ("0", "1"), "x"]
    with pytest.warns(UserWarning) as caught:
        batch, usage = pack(gpt2, examples, max_length=8)
    assert gpt2.tokenizer.decode(batch.tokens[batch.real]) == "456789y" + "4567stu" + "0"
    assert dataclasses.astuple(usage) == (3, 4, 7, 8, 2, 12)
    skipped, cut = (str(warning.message) for warning in caught)
    assert "('x')" in skipped and "2 example(s) were truncated to 8 tokens, losing 12" in cut


@pytest.mark.parametrize("name, batch_tokens", [("gpt2", 256), ("llama", 256), ("llama", 24)])
def test_packed_scores_equal_those_of_each_example_alone(name, batch_tokens, gates, request):
    model = request.getfixturevalue(name)
    assert (pack(model, PAIRS, batch_tokens=batch_tokens)[0].longest is None) == (
        batch_tokens == 24
    )
    scores = hf.language.evaluate(model, PAIRS, gates, batch_tokens=batch_tokens)
    losses = []
    for controller, prefix in ((0 * gates, "base_"), (gates, "")):
        logits, targets = reference_logits(model, PAIRS, controller)
        losses.append(-scipy.special.log_softmax(logits, -1)[np.arange(len(targets)), targets])
        assert getattr(scores, f"{prefix}loss") == pytest.approx(losses[-1].mean(), abs=1e-12)
        assert getattr(scores, f"{prefix}accuracy") == np.mean(logits.argmax(-1) == targets)
    # The jackknife over examples is an independent estimate of the paired error.
    owner = np.repeat(range(len(PAIRS)), [len(completion) for _, completion in PAIRS])
    left_out = [(losses[1] - losses[0])[owner != i].mean() for i in range(len(PAIRS))]
    jackknife = np.std(left_out) * np.sqrt(len(PAIRS) - 1)
    assert scores.loss_change_error == pytest.approx(jackknife, rel=0.05)


def test_the_gradient_of_the_loss_matches_a_difference(llama, gates):
    batch, _ = pack(llama, PAIRS)
    loss = lambda values: completion_loss(llama, batch, gates.with_values(values))
    function, direction = jax.jit(jax.value_and_grad(loss)), np.array([1.0, -2.0, 0.5])
    above, below = (float(function(gates.values + step * direction)[0]) for step in (1e-5, -1e-5))
    slope = float(function(gates.values)[1] @ direction)
    assert slope == pytest.approx((above - below) / 2e-5, rel=1e-6)


def test_the_loss_in_chunks_has_the_derivatives_of_the_plain_formula(gpt2, gates, monkeypatch):
    monkeypatch.setattr(
        "hierflow.language.gating.losses._VOCABULARY_CHUNK", 55
    )  # The last overlaps.
    batch, ids = pack(gpt2, [("12+", "345")])[0], np.array(list(b"12+345"))

    def plain(model, gates):
        logs = jax.nn.log_softmax(model.decoder(ids[:-1], gates))
        return -logs[np.arange(2, 5), ids[3:]].mean()

    def derivatives(loss):
        of = lambda model, values: loss(model, gates.with_values(values))
        slope = lambda *point: jax.value_and_grad(of, (0, 1))(*point)
        return jax.jit(lambda *point: jax.jvp(slope, point, point))(gpt2, gates.values)

    found = derivatives(lambda model, gates: completion_loss(model, batch, gates))
    for own, expected in zip(jax.tree.leaves(found), jax.tree.leaves(derivatives(plain))):
        np.testing.assert_allclose(own, expected, atol=1e-11)


@pytest.mark.parametrize("kind", ["target", "top_k", "full"])
def test_observables_match_their_definitions(kind, llama, gates):
    observable = LogitObservable(kind, 5)
    batch = observable.prepare(llama, pack(llama, PAIRS, batch_tokens=24)[0], gates)
    values = np.asarray(jax.jit(LogitObservable.__call__)(observable, llama, batch, gates))
    logits, targets = reference_logits(llama, PAIRS, gates)
    expected = logits - logits.mean(-1, keepdims=True)
    own = expected[np.arange(len(targets)), targets][:, None]
    if kind == "top_k":
        others = np.where(np.arange(VOCABULARY) == targets[:, None], -np.inf, expected)
        expected = np.hstack([own, -np.sort(-others)[:, :5]])
        expected -= expected.mean(-1, keepdims=True)
    np.testing.assert_allclose(
        values[batch.supervised], own if kind == "target" else expected, atol=1e-12
    )
    assert not values[~batch.supervised].any()
    free = {"target": 1, "top_k": 5, "full": VOCABULARY - 1}[kind]
    assert observable.dimension(llama, batch) == len(targets) * free


@pytest.mark.parametrize("kind", ["target", "top_k", "full"])
def test_only_the_full_observable_builds_all_logits(kind, llama, gates):
    observable = LogitObservable(kind, 5)
    batch = observable.prepare(llama, pack(llama, PAIRS, batch_tokens=24)[0], gates)
    squared = lambda values: (observable(llama, batch, gates.with_values(values)) ** 2).sum()
    program = str(jax.make_jaxpr(jax.grad(squared))(gates.values))
    assert (f",{VOCABULARY}]" in program) == (kind == "full")


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_decoders_lower_for_cuda_and_tpu(name, gates, request):
    model = jax.tree.map(lambda w: np.asarray(w, np.float32), request.getfixturevalue(name))
    weights, structure = jax.tree.flatten(model)
    batch, config = pack(model, PAIRS)[0], model.config
    slots = np.zeros((1, 16, config.key_value_heads, config.head_size), np.float32)

    def everything(model):
        cache = (KeysAndValues(slots, slots),) * config.blocks
        step = _advance(
            model.decoder, gates, cache, np.arange(3)[None], np.array([0]), np.array([2])
        )
        observed = LogitObservable("target")(model, batch, gates)
        return jax.grad(completion_loss)(model, batch, gates), observed, step

    flat = jax.jit(lambda *leaves: jax.tree.leaves(everything(structure.unflatten(leaves))))
    exported = jax.export.export(flat, platforms=["cuda", "tpu"])(*weights)
    assert exported.platforms == ("cuda", "tpu") and "callback" not in exported.mlir_module()
