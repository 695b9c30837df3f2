"""What counts as a parameter, and the check on indices."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hierflow._core.indexing import check_indices
from hierflow._core.parameters import split_parameters, tied_like
from hierflow._core.trees import named_leaves
from tests.frameworks import nnx


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(5, 3, rngs=nnx.Rngs(0))
        self.head = nnx.Embed(5, 3, rngs=nnx.Rngs(1))
        self.head.embedding = self.embed.embedding
        self.norm = nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0))
        self.positions = jnp.ones(3)


def names(model, trainable=None):
    return set(named_leaves(split_parameters(model, trainable)[0]))


def test_an_equinox_module_splits_as_equinox_does():
    model = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    parameters, rebuild = split_parameters(model)
    assert eqx.tree_equal(parameters, eqx.filter(model, eqx.is_inexact_array))
    assert eqx.tree_equal(rebuild(parameters), model)


def test_a_shared_variable_is_one_parameter_under_either_path():
    assert names(Tied()) == {"embed.embedding", "norm.scale", "norm.bias"}
    assert names(Tied(), "head") == names(Tied(), "embed") == {"embed.embedding"}
    model = Tied()
    assert names({"a": model.embed, "b": [model.head]}) == {"a.embedding"}


def test_rebuild_ties_again_on_the_far_side_of_jit_and_compiles_once():
    traces = []

    @eqx.filter_jit
    def gradient(parameters, rebuild):
        traces.append(None)
        both = lambda m: m.embed.embedding[...].sum() + 2 * m.head.embedding[...].sum()
        return jax.grad(lambda p: both(rebuild(p)))(parameters)

    for _ in range(2):
        np.testing.assert_array_equal(gradient(*split_parameters(Tied())).embed.embedding[...], 3)
    assert len(traces) == 1
    copy = tied_like(jax.tree.map(jnp.copy, Tied()), Tied())
    assert copy.head.embedding is copy.embed.embedding


def test_state_is_no_parameter_unless_it_is_named_exactly():
    assert names(Tied(), "norm") == {"norm.scale", "norm.bias"}
    assert names(Tied(), ["norm.mean", "positions"]) == {"norm.mean", "positions"}
    linen = {"params": {"w": jnp.ones(2)}, "batch_stats": {"mean": jnp.ones(2)}}
    assert names(linen) == {"params.w"}
    stateful = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    assert names(stateful) == {"0.weight", "0.bias"}
    with pytest.raises(ValueError, match="Batch statistics"):
        split_parameters(linen, "batch_stats")


def test_a_field_called_value_keeps_its_name():
    class Attention(eqx.Module):
        key: jax.Array
        value: jax.Array

    model = {"attention": Attention(jnp.ones(2), jnp.ones(2))}
    assert names(model, "attention.value") == {"attention.value"}


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z[2],
        lambda z: jnp.tanh(z)[-3],
        lambda z: z[np.array([0, 2])].sum(),
        lambda z: jax.lax.fori_loop(0, 3, lambda i, total: total + z[i], z[0]),
    ],
)
def test_an_index_past_the_end_is_refused_also_under_jit(function):
    def traced(scale):
        check_indices(lambda z: scale * function(z), jnp.ones(2) * scale, name="The teacher")

    with pytest.raises(ValueError, match="The teacher reads past the end"):
        jax.jit(traced)(1.0)


def test_indices_in_range_or_with_a_stated_mode_pass():
    def function(z):
        stated = z.at[5].get(mode="clip") + z.at[5].get(mode="fill", fill_value=0)
        return stated + z[-2]

    shape = jax.ShapeDtypeStruct((2,), jnp.float32)
    assert check_indices(function, shape, name="f") is None
    assert check_indices(lambda z: z[jnp.argmax(z)], shape, name="f") is None
