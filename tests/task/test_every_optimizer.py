"""Every transformation that Optax exports, in `train`, `Simulate` and `Aids.own`.

Each must equal the plain loop that Optax documents for it, or be refused by name.
"""

import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import hierflow as hf
from hierflow._core import stepping

pytestmark = pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
KEY, RATE, STEPS = jax.random.key(0), 0.05, 4
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 3)), RNG.normal(size=(6, 2))
MODEL = eqx.nn.Linear(3, 2, key=KEY)
OBJECTIVE = hf.dynamics.FixedData((X, Y))
TASK = hf.Task(MODEL, data=hf.Dataset(X, Y, (X, Y)))
REFUSED = {"dpsgd", "differentially_private_aggregate"}


def is_matrix(parameters):
    return jax.tree.map(lambda leaf: leaf.ndim == 2, parameters)


def labels(parameters):
    return jax.tree.map(lambda leaf: str(leaf.ndim), parameters)


def matrix_axes(parameters):
    return jax.tree.map(lambda _: contrib.MuonDimensionNumbers(), parameters)


def ascent():
    return optax.chain(contrib.normalize(), optax.sgd(0.02))


def arguments(rate):
    """Values for the arguments that have no default, by name."""
    inner = ["inner", "optimizer", "base_optimizer", "fast_optimizer", "opt", "tx"]
    small = ["clipping", "max_delta", "threshold", "max_norm", "step_size", "weight_decay"]
    values = dict.fromkeys(inner, optax.adam(rate)) | dict.fromkeys([*small, "l2_norm_clip"], 0.1)
    return values | {
        "learning_rate": rate,
        "max_learning_rate": rate,
        "decay": 0.5,
        "eta": 0.1,
        "gamma": 0.5,
        "key": 0,
        "noise_multiplier": 0.0,
        "sync_period": 3,
        "slow_step_size": 0.5,
        "every_k_schedule": 2,
        "max_consecutive_errors": 2,
        "max_linesearch_steps": 3,
        "max_backtracking_steps": 3,
        "adv_optimizer": ascent(),
        "mask": is_matrix,
        "should_transform_fn": lambda step, **_: step % 2 == 0,
        "step_size_fn": lambda step: 1 / (1 + step),
        "transforms": {"1": optax.sgd(rate), "2": optax.adam(rate)},
        "param_labels": labels,
    }


BY_HAND = {
    "chain": lambda rate: optax.chain(optax.clip(0.1), optax.sgd(rate)),
    "named_chain": lambda rate: optax.named_chain(("a", optax.clip(0.1)), ("b", optax.sgd(rate))),
    "inject_hyperparams": lambda rate: optax.inject_hyperparams(optax.adam)(rate),
    "inject_stateful_hyperparams": lambda rate: optax.inject_hyperparams(optax.sgd)(rate),
    "stateless": lambda rate: optax.stateless(lambda g, _: optax.tree.scale(-rate, g)),
    "stateless_with_tree_map": lambda rate: optax.stateless_with_tree_map(lambda g, _: -rate * g),
    "freeze": lambda rate: optax.chain(optax.sgd(rate), optax.freeze(is_matrix)),
    "selective_transform": lambda rate: optax.selective_transform(
        optax.sgd(rate), freeze_mask=False
    ),
    "snapshot": lambda rate: optax.snapshot("norm", optax.tree.norm),
    "monitor": lambda rate: optax.monitor({"norm": optax.tree.norm}),
    "measure_with_ema": lambda rate: optax.measure_with_ema(lambda g: g, 0.5),
    "scale_by_muon": lambda rate: optax.masked(
        contrib.scale_by_muon(weight_dimension_numbers=matrix_axes), is_matrix
    ),
    "opaque sam": lambda rate: contrib.sam(optax.sgd(rate), ascent(), opaque_mode=True),
    "schedule_free": lambda rate: contrib.schedule_free(optax.sgd(rate), rate),
}


@functools.cache
def exported():
    """What builds a transformation: its annotation says so, or it is an alias without one."""
    found = {}
    for module in (optax, contrib):
        for name in dir(module):
            function = vars(module).get(name)
            if not inspect.isfunction(function) or name.startswith("_"):
                continue
            if "Transformation" in str(inspect.signature(function).return_annotation):
                found[name] = function
    unannotated = ["nadam", "nadamw", "scale_by_factored_rms", "MultiSteps"]
    found |= {name: getattr(optax, name) for name in unannotated}
    return found | {name: getattr(contrib, name) for name in ("dog", "dowg")}


@functools.cache
def factory_of(name):
    if name in BY_HAND:
        return BY_HAND[name]
    function = exported()[name]
    listed = inspect.signature(function).parameters.values()
    wanted = [p.name for p in listed if p.default is p.empty or p.name in ("learning_rate", "key")]
    wanted = [name for name in wanted if name != "kwargs"]
    return lambda rate: function(**{name: arguments(rate)[name] for name in wanted})


def plain(name, optimizer):
    """The losses of the documented loop."""
    weights = optax.LookaheadParams.init_synced(MODEL) if name == "lookahead" else MODEL
    update_of = optax.with_extra_args_support(optimizer).update

    def step(carry, _):
        weights, state = carry
        trained = weights.fast if name == "lookahead" else weights
        scored = weights.slow if name == "lookahead" else weights
        if name.startswith("schedule_free"):
            scored = contrib.schedule_free_eval_params(state, weights)
        value, gradient = jax.value_and_grad(OBJECTIVE)(trained)
        extras = {"value": value, "grad": gradient, "value_fn": lambda model: OBJECTIVE(model)}
        if name == "sophia":
            extras = {"obj_fn": OBJECTIVE}
        if name.endswith("sam"):
            extras = {"grad_fn": lambda model, _: jax.grad(OBJECTIVE)(model)}
        update, state = update_of(gradient, state, weights, **extras)
        return (optax.apply_updates(weights, update), state), OBJECTIVE(scored)

    start = weights, optimizer.init(weights)
    if name == "monitor":  # Its state has its final structure only after a step.
        start = weights, step(start, None)[0][1]
    return jax.lax.scan(step, start, length=STEPS + 1)[1]


# An alias such as `adam` is its `scale_by_adam` and then the rate, so it stands for both.
NAMES = sorted((set(exported()) - {f"scale_by_{name}" for name in exported()}) | set(BY_HAND))
GROUPS = [NAMES[first::6] for first in range(6)]


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: f"from {names[0]}")
def test_each_equals_its_plain_loop(names, monkeypatch):
    """A group is one program, since compiling each alone would take minutes."""
    # The plain loop draws its noise from the optimizer's own key.
    monkeypatch.setattr(stepping, "fold_into_keys", lambda state, key: state)
    aids, method = hf.dynamics.Aids(clip=None), hf.Simulate(1)

    def routes(name):
        factory = factory_of(name)
        optimizer = factory(RATE)
        trained = hf.train(MODEL, OBJECTIVE, optimizer, STEPS).records["loss"]
        aided = hf.evolve(TASK, aids.own(factory)(RATE), STEPS, key=KEY, method=method)
        return plain(name, optimizer), trained, aided.test_loss.mean

    curves = jax.jit(lambda: {name: routes(name) for name in names if name not in REFUSED})()
    for name, (wanted, *others) in curves.items():
        assert np.isfinite(wanted).all(), name
        for other in others:
            np.testing.assert_allclose(other, wanted, rtol=1e-9, err_msg=name)


def test_what_cannot_be_served_is_refused_by_name():
    def update(gradient, count, parameters):
        noise = optax.tree.random_like(jax.random.fold_in(KEY, count), gradient)
        return optax.tree.add(gradient, noise), count + 1

    refusals = {name: factory_of(name)(RATE) for name in REFUSED}
    refusals["has shape"] = optax.stateless_with_tree_map(lambda g, _: g.mean(0))
    for message, optimizer in refusals.items():
        with pytest.raises(ValueError, match=message):
            hf.train(MODEL, OBJECTIVE, optimizer, 1)
        with pytest.raises(ValueError, match=message):
            hf.evolve(TASK, optimizer, 1, key=KEY)
    with pytest.raises(ValueError, match="keeps no key in its state"):
        hf.evolve(TASK, optax.GradientTransformation(lambda _: 0, update), 1, key=KEY)


class Shifted(eqx.Module):
    weights: jax.Array
    shift: jax.Array

    def __call__(self, x):
        return self.weights @ x + self.shift


LINE = hf.Task(
    Shifted(jnp.zeros(50), jnp.zeros(())), hf.Teacher(lambda z: z[0], k=1), hf.Gaussian(4000, False)
)


def test_runs_and_copies_have_their_own_noise_and_the_head_feels_all_of_it():
    """Each coordinate follows `w <- w - rate (w - w* + noise)`."""
    optimizer, steps = optax.noisy_sgd(0.2, eta=1.0, gamma=0.0, key=0), 15
    variance = 0.2**2 * sum(0.8 ** (2 * t) for t in range(steps))
    seen = {"shift": lambda model: model.shift}
    method = hf.Limit(4, 100, probes=0, test_samples=16)
    runs = hf.evolve(
        LINE, optimizer, steps, key=KEY, method=method, observables=seen, stride=steps
    ).runs
    assert runs["overlap"][:, -1].var() == pytest.approx(variance / 4, rel=0.4)
    assert runs["shift"][:, -1].var() == pytest.approx(variance, rel=0.4)
    ensemble = hf.train_ensemble(jnp.zeros(400), lambda w: w**2 / 2, optimizer, steps)
    assert float(ensemble.model.var()) == pytest.approx(variance, rel=0.25)


def test_a_lazy_limit_scores_a_part_that_is_schedule_free_at_its_average():
    parts = {"1": contrib.schedule_free_sgd(0.2, b1=0.5), "0": optax.set_to_zero()}
    x = z = 0.0
    for step in range(8):
        z -= 0.2 * (0.5 * x + 0.5 * z - 1)
        x += (z - x) / (step + 1)
    task, method = LINE.with_data(hf.Gaussian(20_000)), hf.Limit(2, 2, probes=0, matrix="lazy")
    run = hf.evolve(task, optax.partition(parts, labels), 8, key=KEY, method=method)
    for loss in (run.train_loss, run.test_loss):
        assert loss.mean[-1] == pytest.approx((x - 1) ** 2 / 2, rel=0.03)
    assert float(run.model().weights[0]) == pytest.approx(x, rel=0.02)


def test_a_resumed_run_continues_from_the_weights_that_were_not_scored():
    for name in ("lookahead", "schedule_free_adamw"):
        optimizer = factory_of(name)(RATE)
        half = hf.train(MODEL, OBJECTIVE, optimizer, 2)
        whole = hf.train(MODEL, OBJECTIVE, optimizer, 2, resume=half)
        np.testing.assert_allclose(whole.records["loss"], plain(name, optimizer), rtol=1e-9)
        np.testing.assert_allclose(OBJECTIVE(whole.model), whole.records["loss"][-1])
