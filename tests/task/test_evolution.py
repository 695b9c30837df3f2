import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.dynamics.engine import job, plan
from tests.task.plain import OPTIMIZERS, Committee, committee, make_task, smooth

KEY, ADAM = jax.random.key(0), OPTIMIZERS["adam"]
TASK = make_task(20, 60, unequal=True, classify=True)
SEEN = {
    "accuracy": hf.task.SampleMean(lambda output, label: output * label > 0),
    "again": hf.task.SampleMean(TASK.loss, "training"),
    "readout": lambda model: model.readout,
}
METHOD = hf.Simulate(3, matrix="lazy")


def evolve(steps=6, **options):
    return hf.evolve(TASK, ADAM, steps, key=KEY, method=METHOD, observables=SEEN, **options)


@pytest.fixture(scope="module")
def real():
    return evolve()


def test_records_describe_the_real_model_of_each_run_at_each_step(real):
    variances, frame = TASK.data.variances, TASK.teacher.basis
    x = np.random.default_rng(0).normal(size=(200_000, 20)) * np.sqrt(variances)
    labels = jax.vmap(TASK.teacher)(x)
    for run, step in ((0, 0), (1, 4), (2, 6)):
        model, at = real.model(run, step), lambda name, i=(run, step): real.runs[name][i]
        assert type(model) is Committee
        np.testing.assert_allclose(at("overlap"), model.hidden * variances @ frame.T, atol=1e-12)
        np.testing.assert_allclose(at("gram"), model.hidden * variances @ model.hidden.T)
        np.testing.assert_array_equal(at("readout"), model.readout)
        outputs = jax.vmap(model)(x)
        assert at("test_loss") == pytest.approx(float(TASK.loss(outputs, labels).mean()), abs=0.004)
        assert at("accuracy") == pytest.approx(float((outputs * labels > 0).mean()), abs=0.012)
    np.testing.assert_allclose(real.runs["again"], real.runs["train_loss"])
    np.testing.assert_allclose(real.test_loss.error, real.runs["test_loss"].std(0, ddof=1) / 3**0.5)
    with pytest.raises(ValueError, match="runs 0 to 2 and the steps 0 to 6"):
        real.model(3)


def test_a_repeated_call_compiles_nothing(real, caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        again = evolve()
    assert "Compiling" not in caplog.text
    np.testing.assert_array_equal(again.runs["gram"], real.runs["gram"])


def test_a_stride_and_a_mesh_change_no_number(real):
    other = evolve(stride=4, mesh=hf.device_mesh(jax.devices()[:2]))
    assert other.record_steps.tolist() == [0, 4, 6]
    for name, values in real.runs.items():
        np.testing.assert_allclose(other.runs[name], values[:, [0, 4, 6]], atol=1e-10)
    np.testing.assert_allclose(other.model(2).hidden, real.model(2).hidden, atol=1e-10)


def test_an_interrupted_stage_resumes_to_the_same_bits_and_a_stored_one_runs_nothing(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, "_CHUNK_WORK", 1)
    for name in ("_SAVE_WORK", "_WRITE_COST"):
        monkeypatch.setattr(job, name, 0)
    whole, advance, calls = evolve(), job.advance, []

    def attempt(allowed, **options):
        def counted(step, states, span, layout):
            calls.append(span)
            if len(calls) > allowed:
                raise InterruptedError
            return advance(step, states, span, layout)

        calls.clear()
        monkeypatch.setattr(job, "advance", counted)
        with hf.runner.open_study(tmp_path / "run", "test", **options) as study:
            return study.stage("real", evolve)

    with pytest.raises(InterruptedError):
        attempt(4)
    resumed = attempt(100, resume=True)
    assert calls[0][0] == 4
    stored = attempt(0, resume=True)
    monkeypatch.setattr(job, "advance", advance)
    for each in (resumed, stored):
        jax.tree.map(np.testing.assert_array_equal, each.runs, whole.runs)
    np.testing.assert_array_equal(stored.model(1, 3).hidden, whole.model(1, 3).hidden)


def test_population_training_in_random_frames_is_training_on_the_exact_risk():
    init = lambda key: hf.ThreeLayer.init(key, 12, (2, 2), row_norm=0.5)
    teacher, weights = hf.models.hierarchy_teacher(), [1, 1, 0.5, 1, 2]
    options = {"init": init, "random_frame": True, "sector_weights": weights}
    task = hf.Task(init(KEY), teacher, hf.Gaussian(None), **options)
    real = hf.evolve(task, ADAM, 8, key=KEY, method=hf.Simulate(2))
    risk = hf.PopulationRisk(real.teacher(1), weights=weights)
    plain = hf.train(real.model(1, 0), risk, ADAM, 8, observables={"e": risk.sector_errors})
    np.testing.assert_allclose(real.runs["sector_errors"][1], plain.records["e"], atol=1e-9)
    np.testing.assert_allclose(real.runs["train_loss"][1], plain.records["loss"], atol=1e-9)
    np.testing.assert_allclose(real.model(1).V, plain.model.V, atol=1e-8)
    assert abs(real.teacher(0).basis - real.teacher(1).basis).max() > 0.1
    assert abs(real.model(0, 0).V - real.model(1, 0).V).max() > 0.1


def test_sector_errors_under_unequal_variances_sum_to_the_sampled_loss():
    student = hf.ThreeLayer.init(KEY, 5, (2, 1), scale=0.3)
    variances, teacher = np.linspace(0.3, 1.0, 5), hf.Teacher(hf.models.hierarchy_teacher())
    task = hf.Task(student, teacher, hf.Gaussian(10**6, False, variances, noise=0.5))
    real = hf.evolve(task, ADAM, 0, key=KEY, method=hf.Simulate(2))
    assert real.sector_errors.mean.shape == (1, 5)
    assert real.sector_errors.mean.sum() + 0.125 == pytest.approx(real.test_loss.mean[0])
    assert real.train_loss.mean[0] == pytest.approx(real.test_loss.mean[0], rel=0.02)


def test_a_line_search_in_float32_solves_least_squares():
    with jax.enable_x64(False):
        model = eqx.nn.Linear(6, "scalar", use_bias=False, key=KEY)
        task = hf.Task(model, hf.Teacher(lambda z: z[0] - 2 * z[1], k=2), hf.Gaussian(30))
        real = hf.evolve(task, optax.lbfgs(), 20, key=KEY, method=hf.Simulate(1))
        assert real.test_loss.mean.dtype == np.float32
        np.testing.assert_allclose(real.model().weight[0], [1, -2, 0, 0, 0, 0], atol=1e-3)
        with pytest.raises(ValueError, match="as a line search does"):
            hf.evolve(task, optax.lbfgs(), 1, key=KEY, method=hf.Limit())


def test_a_diverged_run_is_reported_and_gives_no_model():
    model = eqx.nn.Linear(6, "scalar", key=KEY)
    task = hf.Task(model, hf.Teacher(smooth, k=2), hf.Gaussian(30, reuse=False))
    real = hf.evolve(task, optax.sgd(1e20), 12, key=KEY, method=hf.Simulate(2))
    assert real.status.name == "diverged" and real.diverged.all()
    assert np.isfinite(real.test_loss.mean[0]) and np.isnan(real.test_loss.mean[-1])
    with pytest.raises(ValueError, match="had diverged"):
        real.model()
    assert hf.compare(real, real).verdict == "inconclusive"


def test_curves_draw_the_means_on_the_users_axes(real):
    figure, ax = hf.plot.subplots()
    assert hf.plot.curves(theory={"$a": real}, simulation=real, ax=ax) is figure
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), real.test_loss.mean)
    bad = eqx.tree_at(lambda run: run.status, real, hf.Status.of("unreliable", step=3))
    marked = hf.plot.curves(bad).axes[0]
    assert "unreliable from step 3" in marked.lines[0].get_label()
    assert marked.lines[1].get_xydata().tolist() == [[3, real.test_loss.mean[3]]]
    with pytest.raises(ValueError, match="but not 'loss'"):
        hf.plot.curves(real, quantities="loss")


class Skipping(Committee):
    skip: jax.Array

    def __call__(self, x):
        return super().__call__(x) + self.skip @ x


class Normalising(Committee):
    def __call__(self, x):
        return super().__call__(x / jnp.linalg.norm(x))


class Constrained(Committee):
    def __call__(self, x):
        """The bound is far away, at the start and at random weights."""
        return self.readout @ jnp.tanh(jnp.clip(self.hidden, -50, 50) @ x + self.bias)


def limit_of(model):
    return hf.evolve(task_of(model), ADAM, 1, key=KEY, method=hf.Limit())


PARTS, TEACHER, DATA = jax.tree.leaves(committee(8)), hf.Teacher(smooth, k=2), hf.Gaussian(9)
task_of = lambda model, teacher=TEACHER, data=DATA: hf.Task(
    model, teacher, data, first_layer=lambda m: m.hidden
)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: limit_of(Skipping(*PARTS, jnp.zeros(8))), "only through first_layer"),
        (lambda: limit_of(Normalising(*PARTS)), "only through first_layer"),
        (lambda: limit_of(Constrained(*PARTS)), "only through first_layer"),
        (lambda: hf.Gaussian(9, variances=[1.0, -1.0]), "variances"),
        (lambda: task_of(committee(8), data=hf.Gaussian(9, variances=[1.0] * 7)), "7 variances"),
        (lambda: TASK.with_data(hf.Gaussian(9, variances=[1.0] * 7)), "7 variances"),
        (lambda: task_of(committee(8), hf.Teacher(lambda z: z[2], k=2)), "2 entries"),
        (lambda: task_of(committee(8), hf.Teacher(jnp.sum, k=9)), "reads 9 inputs"),
        (lambda: hf.Gaussian(9, reuse=False, batch_size=3), "reused samples"),
        (lambda: hf.evolve(TASK.with_data(hf.Gaussian(10**10)), ADAM, 9, key=KEY), "max_bytes"),
        (lambda: hf.evolve(TASK, ADAM, 10**9, key=KEY), "max_bytes"),
        (lambda: hf.evolve(TASK, optax.adam, 1, key=KEY), "Optax transformation"),
        (lambda: hf.evolve(TASK, ADAM, 1, key=KEY, observables={"gram": len}), "built in"),
    ],
)
def test_bad_input_is_refused_before_any_work(call, message, monkeypatch):
    monkeypatch.setattr(job.Job, "__call__", lambda *_: pytest.fail("Work began."))
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()


def test_a_resume_refuses_another_optimizer_or_other_data(tmp_path):
    def attempt(optimizer, task=TASK, **options):
        with hf.runner.open_study(tmp_path / "run", "test", **options) as study:
            arguments = {"key": KEY, "method": METHOD, "observables": SEEN}
            return study.stage("real", lambda: hf.evolve(task, optimizer, 6, **arguments))

    attempt(ADAM)
    with pytest.raises(ValueError, match="its optimizer, its loss"):
        attempt(optax.adam(0.011), resume=True)
    other = TASK.with_data(hf.Gaussian(60, variances=TASK.data.variances[::-1]))
    with pytest.raises(ValueError, match="its model, data, key"):
        attempt(ADAM, other, resume=True)
    assert attempt(optax.adam(0.01), resume=True).status


def test_max_bytes_counts_the_optimizers_state():
    hoarder = optax.GradientTransformation(
        lambda _: jnp.zeros((4096, 4096)), lambda g, s, _: (g, s)
    )
    with pytest.raises(ValueError, match="max_bytes"):
        hf.evolve(TASK, hoarder, 1, key=KEY, max_bytes=2**26)
    with pytest.raises(ValueError, match="max_bytes"):
        hf.train(jnp.ones(2), jnp.sum, hoarder, 1, max_bytes=2**26)
