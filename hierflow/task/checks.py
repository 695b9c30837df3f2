"""Whether the parts of a task fit together. A task is checked once, when it is made."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.indexing import check_integers
from .._core.trees import describe
from .calling import Learner
from .data.base import Examples


def takes_input(learner: Learner, x: PyTree) -> bool:
    """Whether the model can be called on one input like `x`."""
    try:
        _outputs(learner, x)
    except Exception:  # Each library has its own errors for a wrong shape.
        return False
    return True


def outputs_on(learner: Learner, x: PyTree) -> PyTree:
    """The shapes of the outputs on a batch of one input like `x`, which the model must take."""
    try:
        outputs = _outputs(learner, x)
    except Exception as error:
        how = "a single example, with no batch axis" if learner.call.by_example else "a whole batch"
        raise ValueError(
            f"The model cannot be called on one input, {describe(x)}: {error}. It gets {how}."
        ) from error
    if learner.call.special is None:
        changes = learner.rebuild.changed_by(lambda model: model(_zeros(x)), learner.parameters)
        if changes:
            raise ValueError(
                f"A call changes the model's state {changes[0]}, which would be lost on single "
                "examples. Give apply=, which gets the whole batch and returns the model."
            )
    return outputs


def check_loss(learner: Learner, example: Examples, known: list[Examples]) -> None:
    """One example must give one number, and no label or token may index outside an array."""
    outputs = outputs_on(learner, example.x)

    def loss(outputs: PyTree, y: PyTree) -> Array:
        return jnp.asarray(learner.loss(*jax.tree.map(lambda x: x[0], (outputs, y)))).squeeze()

    def total(parameters: PyTree, x: PyTree) -> Array:
        found = learner.call(learner.rebuild, parameters, x, jax.random.key(0), False)[0]
        return jnp.stack([leaf.sum() for leaf in jax.tree.leaves(found)]).sum()

    if (shape := jax.eval_shape(loss, outputs, _as_batch(example.y)).shape) != ():
        raise ValueError(f"The loss of one sample must be a scalar, but it has shape {shape}.")
    for x, y in known:
        check_integers(loss, outputs, y)
        check_integers(total, learner.parameters, x)


def _outputs(learner: Learner, x: PyTree) -> PyTree:
    def call(learner: Learner, batch: PyTree) -> PyTree:
        return learner.call(learner.rebuild, learner.parameters, batch, jax.random.key(0), False)[0]

    return eqx.filter_eval_shape(call, learner, _as_batch(x))


def _as_batch(example: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), example)


def _zeros(example: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), example)
