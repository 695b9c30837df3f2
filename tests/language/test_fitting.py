"""Validation, the penalty and checkpoints of an ordinary fit."""

import dataclasses
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import scipy.special

import hierflow as hf
from hierflow.language import Gates, Packing, Retention, Training, Validation, fit_controller
from hierflow.language.gating.losses import anchor_of, divergence
from hierflow.language.text.splits import epochs, shuffled

PAIRS = [(f"{i:02}?", " yes" if i % 2 else " yep") for i in range(16)]
NEAR = [(f"{i}?", " yes") for i in range(20, 24)]
FAR = [(f"{i}?", " NO!") for i in range(20, 24)]
OTHER = [f"{word} {i}" for i, word in enumerate(["ferry", "tides", "winds", "boats"] * 2)]
PACKING = Packing(batch_tokens=24, end_token=False)
DATA = Path(__file__).parents[1] / "data"


def fit(model, box=1.0, steps=12, rate=0.1, **options):
    gates, options = Gates("foldable", box=box), {"retention": None} | options
    options = {"packing": PACKING} | options
    return fit_controller(model, PAIRS, gates, Training(steps, rate), **options)


def loss(model, examples, controller):
    return hf.language.evaluate(model, examples, controller, batch_tokens=24).loss


def test_a_plain_fit_is_the_general_loop_on_the_same_rows(gpt2, key):
    found, keys = fit(gpt2, box=0.3), jax.random.split(key, 3)
    rows = epochs(PACKING.pack(gpt2, shuffled(PAIRS, keys[0]))[0], keys[2])
    expected = hf.control.fit_gates(
        gpt2.with_sites("foldable"),
        hf.language.completion_loss,
        rows,
        0 * found.controller,
        optax.adam(0.1),
        steps=12,
    )
    assert found.controller.size == 64 and "ended on the box of 0.3" in found.advice
    np.testing.assert_allclose(found.losses, expected.losses, atol=1e-10)
    np.testing.assert_allclose(found.controller.values, expected.controller.values, atol=1e-9)


def test_validation_keeps_the_gates_of_the_best_step(gpt2):
    result = fit(gpt2, validation=Validation(NEAR, every=5))
    seen = result.validation
    assert seen.steps.tolist() == [0, 5, 10, 12] and seen.best.loss == seen.losses.min()
    assert seen.losses[0] == pytest.approx(loss(gpt2, NEAR, 0 * result.controller))
    assert seen.best.loss == pytest.approx(loss(gpt2, NEAR, result.controller))
    shorter = fit(gpt2, steps=seen.best.step)
    np.testing.assert_array_equal(result.controller.values, shorter.controller.values)


def test_a_fit_that_gets_worse_stops_early_with_its_best_gates(gpt2):
    result = fit(gpt2, steps=200, validation=Validation(FAR, every=3, patience=2))
    best = result.validation.best
    assert len(result.losses) - 1 == best.step + 6 < 200 and result.status
    assert loss(gpt2, FAR, result.controller) == pytest.approx(result.validation.losses.min())
    assert result.validation.losses[-1] > best.loss


def test_an_automatic_box_is_the_best_of_separate_fits(gpt2):
    result = fit(gpt2, box="auto", rate=None, validation=Validation(NEAR))
    separate = {
        (box, rate): fit(gpt2, box, rate=rate, validation=Validation(NEAR))
        for box, rate, *_ in result.validation.candidates
    }
    best = min(separate.values(), key=lambda own: own.validation.best.loss)
    assert len(separate) == 4 and result.validation.best == best.validation.best
    assert result.controller.box == best.controller.box > 0.1
    np.testing.assert_array_equal(result.controller.values, best.controller.values)


def test_the_divergence_is_that_of_the_two_distributions(gpt2, gates):
    batch, ids = hf.language.pack(gpt2, ["ferry 1"])[0], list(b"ferry ")
    base, gated = (scipy.special.softmax(gpt2.logits(ids, own), -1) for own in (0 * gates, gates))
    found = jax.jit(divergence)(gpt2, batch, gates, anchor_of(gpt2, batch))
    assert found == pytest.approx(scipy.special.rel_entr(base, gated).sum(-1).mean(), rel=1e-9)


def test_the_penalty_keeps_other_text_and_forgetting_is_measured_on_the_rest(gpt2):
    free, held = (fit(gpt2, retention=Retention(OTHER, weight)) for weight in (0.0, 100.0))
    np.testing.assert_array_equal(free.controller.values, fit(gpt2).controller.values)
    assert free.losses[0] == pytest.approx(held.losses[0]) and held.forgetting.usage.examples == 2
    batch = hf.language.pack(gpt2, OTHER)[0]
    measure = lambda own: jax.jit(divergence)(gpt2, batch, own.controller, anchor_of(gpt2, batch))
    assert measure(held) < measure(free) / 2


def test_a_fit_that_diverges_says_so_and_keeps_finite_gates(gpt2):
    result = fit(gpt2, box=1e4, rate=1e3, steps=5)
    assert (result.status.name, int(result.status.step)) == ("diverged", 1)
    assert np.isnan(result.losses).tolist() == [False] + [True] * 5
    assert not np.any(result.controller.values)


@pytest.fixture(scope="module")
def uninterrupted(gpt2):
    options = dict(box="auto", rate=None, validation=Validation(NEAR), retention=Retention(OTHER))
    return options, fit(gpt2, **options)


@pytest.mark.parametrize("stop_after", [3, 20])
def test_an_interrupted_fit_resumes_to_the_same_bits(
    stop_after, uninterrupted, gpt2, tmp_path, monkeypatch
):
    monkeypatch.setattr("hierflow.language.gating.checkpoints._SECONDS_BETWEEN_WRITES", 0)
    (options, whole), path, calls = uninterrupted, tmp_path / "state", []

    def count(label, done, total):
        calls.extend([label] * (done > 0 and label.startswith("Training")))
        if len(calls) == stop_after and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(gpt2, **options, checkpoint=path, progress=count)
    with pytest.raises(ValueError, match="differs in the steps"):
        fit(gpt2, **options, steps=13, checkpoint=path)
    resumed = fit(gpt2, **options, checkpoint=path, progress=count)
    assert len(calls) == 4 * 12 and resumed.validation.candidates == whole.validation.candidates
    np.testing.assert_array_equal(resumed.controller.values, whole.controller.values)
    np.testing.assert_array_equal(resumed.losses, whole.losses)
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(ValueError, match="damaged"):
        fit(gpt2, **options, checkpoint=path)


def test_a_checkpoint_of_another_optimizer_is_refused(gpt2, tmp_path):
    def run(rate):
        training, options = Training(1, optimizer=optax.sgd(rate)), {"retention": None}
        fit_controller(gpt2, PAIRS, Gates(), training, checkpoint=tmp_path / "state", **options)

    run(0.1), run(0.1)
    with pytest.raises(ValueError, match="differs in the optimizer"):
        run(0.2)


def test_a_released_checkpoint_resumes(gpt2, tmp_path):
    path, labels = shutil.copy(DATA / "fit_checkpoint_v1.safetensors", tmp_path), []
    options = {"checkpoint": path, "progress": lambda label, *_: labels.append(label)}
    options["packing"] = Packing(batch_tokens=24)  # Which then meant no end token.
    result = fit(
        gpt2, validation=Validation(NEAR, every=5), retention=Retention(weight=0), **options
    )
    assert result.losses[-1] == pytest.approx(5.425139133311831, rel=1e-9)
    assert labels[0] == "Training gates from step 7"


def test_a_released_checkpoint_of_an_own_optimizer_resumes_under_any_jax(gpt2, tmp_path):
    def run(rate):
        path = shutil.copy(DATA / "fit_checkpoint_v1_adamw.safetensors", tmp_path)
        training = Training(8, optimizer=optax.adamw(optax.cosine_decay_schedule(rate, 8)))
        options = {"retention": None, "checkpoint": path}
        return fit_controller(gpt2, PAIRS, Gates(box=1.0), training, **options)

    assert run(0.1).losses[-1] == pytest.approx(5.594630936245679, rel=1e-8)
    with pytest.raises(ValueError, match="differs in the optimizer"):
        run(0.12)


def test_a_packing_of_ones_own_keeps_the_end_token(gpt2):
    result = fit(gpt2, steps=1, packing=Packing(batch_tokens=24))
    assert result.controller.origin.end_token and result.usage.tokens == 16 * (4 + 1)


def test_a_fit_with_no_options_validates_stops_and_can_be_exported(gpt2, tmp_path):
    pairs = [(f"{i:02}?", " yes") for i in range(25)]
    result = fit_controller(gpt2, pairs)
    seen, gates = result.validation, result.controller
    assert (result.usage.examples, seen.usage.examples, seen.usage.tokens) == (20, 5, 25)
    assert gates.widths == gpt2.sites("foldable") and gates.box == 2 and gates.origin.end_token
    assert seen.best.loss < seen.losses[0] - 0.2 and np.isfinite(result.forgetting.loss_change)
    assert seen.steps[-1] == 150 or seen.losses[-5:].min() > seen.losses[:-5].min() - 0.002
    scores = hf.language.evaluate(gpt2, pairs[:5], gates)
    assert scores.usage.tokens == 25 > hf.language.evaluate(gpt2, pairs[:5]).usage.tokens
    hf.language.export_peft(gpt2, gates, tmp_path / "adapter")
    few = fit_controller(gpt2, pairs[:20])
    assert few.validation is None and len(few.losses) == 51 and few.usage.examples == 20


def test_a_fit_of_no_set_length_stops_fifty_steps_after_its_last_gain(gpt2):
    result = fit(gpt2, steps=None, validation=Validation(FAR))
    assert len(result.losses) - 1 <= result.validation.best.step + 50 < 150


def test_validation_leaves_out_what_is_trained_on(gpt2):
    with pytest.warns(UserWarning, match="3 validation example.* also trained on"):
        seen = fit(gpt2, steps=1, validation=Validation(PAIRS[:3] + NEAR)).validation
    assert str(seen.usage).startswith("4 of 7")
    with pytest.raises(ValueError, match="Every validation example is also trained on"):
        fit(gpt2, validation=Validation(PAIRS))
    with pytest.raises(TypeError, match=r"must be Validation\(examples\)"):
        fit(gpt2, validation=NEAR)


def test_a_schedule_free_fit_is_validated_at_the_gates_that_it_returns(gpt2, key):
    optimizer, keys = optax.contrib.schedule_free_adamw(0.1), jax.random.split(key, 3)
    options = {"packing": PACKING, "validation": Validation(NEAR), "retention": None}
    result = fit_controller(gpt2, PAIRS, Gates(), Training(8, optimizer=optimizer), **options)
    assert result.validation.best.loss == pytest.approx(loss(gpt2, NEAR, result.controller))
    rows = epochs(PACKING.pack(gpt2, shuffled(PAIRS, keys[0]))[0], keys[2])
    start, model = 0 * result.controller, gpt2.with_sites("foldable")
    plain = hf.control.fit_gates(
        model, hf.language.completion_loss, rows, start, optimizer, steps=8
    )
    np.testing.assert_allclose(result.controller.values, plain.controller.values, atol=1e-9)


def test_another_name_or_chat_setting_warns(gpt2, folders, tmp_path):
    fit(gpt2).controller.save(tmp_path / "gates")
    controller = hf.Controller.load(tmp_path / "gates")
    assert controller.origin == (str(folders["gpt2"]), False, False)
    copy = hf.language.load(shutil.copytree(folders["gpt2"], tmp_path / "copy"), dtype="float64")
    with pytest.warns(UserWarning, match="made for .*gpt2.* used on .*copy.*same weights"):
        loss(copy, NEAR, controller)
    on_chats = controller.for_model(gpt2, controller.origin._replace(chat=True))
    with pytest.warns(UserWarning, match="fitted with the chat template"):
        loss(gpt2, NEAR, on_chats)
    with pytest.warns(UserWarning, match="Only one of these"):
        assert (controller + on_chats).origin == (str(folders["gpt2"]), None, False)


def test_every_version_of_the_file_opens():
    model = {"w": np.arange(6.0).reshape(2, 3)}
    first, second, third = (
        hf.Controller.load(DATA / f"controller_v{n}.safetensors", model=model) for n in (1, 2, 3)
    )
    assert (first.sites, first.origin) == ((0, "0", "mlp:input"), (None, None, None))
    assert (second.sites, second.origin) == ((0, "1.attention.key"), ("some/model", True, None))
    np.testing.assert_allclose(second.values, [0.05, -0.25])
    assert third.origin == ("some/model", True, True)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Gates(box=0), "box"),
        (lambda: Training(10**9), "at most"),
        (lambda: Training(5, 0.1, optax.sgd(0.1)), "not both"),
        (lambda: Validation(patience=0), "patience"),
        (lambda: Retention(weight=-1), "weight"),
        (lambda: dataclasses.replace(PACKING, max_length=1), "max_length"),
    ],
)
def test_bad_options_are_refused_when_they_are_made(make, message):
    with pytest.raises(ValueError, match=message):
        make()
