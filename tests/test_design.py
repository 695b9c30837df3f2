"""What all the packages do alike."""

import inspect

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf

PACKAGES = [getattr(hf, name) for name in hf.__all__ if inspect.ismodule(getattr(hf, name))]
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in PACKAGES
    for name in package.__all__
}


def test_public_names_are_documented_and_take_shared_options_by_keyword():
    for name, public in PUBLIC.items():
        # A dataclass or named tuple without a docstring gets its signature as one.
        assert public.__doc__ and not public.__doc__.startswith(f"{public.__name__}("), name
        for option in inspect.signature(public).parameters.values():
            if option.name in ("mesh", "chunk_size", "max_bytes") and public is not hf.runner.Study:
                assert option.kind is option.KEYWORD_ONLY, (name, option.name)


def test_a_bare_seed_is_refused_as_a_key():
    loss = lambda w, x, tap: tap("h", w * x).sum()
    calls = [
        lambda: hf.train(jnp.ones(2), jnp.sum, optax.sgd(1), 1, key=0),
        lambda: hf.train_ensemble(jnp.ones((2, 2)), jnp.sum, optax.sgd(1), 1, key=0),
        lambda: hf.control.select_gates(
            jnp.ones(2), loss, jnp.ones(2), gates=1, by="random", key=0
        ),
        lambda: hf.dmft.simulate_frozen([1.0], samples=2, learning_rate=0.1, steps=1, key=0),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="key must be a random key"):
            call()


def test_one_pattern_selects_the_same_weights_for_drivers_optimizers_and_instruments():
    model = {"a": {"in": {"w": jnp.ones(2)}, "out": {"w": jnp.ones(2)}}}
    loss = lambda model, *_: jnp.sum(model["a"]["in"]["w"] * model["a"]["out"]["w"])
    trained = hf.train(model, loss, optax.sgd(0.5), 1, trainable="*.in").model
    clocked = hf.train(model, loss, hf.muon(0.5, clocks={"*.out": 0.0}), 1).model
    for moved in (trained, clocked):
        np.testing.assert_array_equal([moved["a"][x]["w"][0] for x in ("in", "out")], [0.5, 1])
    observable = lambda model, x, tap: loss(model)[None]
    probe, step = (
        hf.control.Probe((), observable),
        hf.control.WeightStep(loss, (), parameters="*.in"),
    )
    field = hf.control.step_field(model, probe, step)
    assert field.parameters == ("a.in.w",)
