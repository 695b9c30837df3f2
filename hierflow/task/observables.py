"""A user's observables: functions of the model, and means over samples."""

from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from .._core.checks import check_choice
from .._core.chunks import chunked_map
from .._core.stepping import TrainingPoint
from .._core.tangents import jvp
from .._core.trees import flatten_named
from ..dynamics.calling import Observables
from .task import Task


class SampleMean(eqx.Module):
    """The mean of `function(output, label)` over samples, as an observable of `evolve`.

    `SampleMean(lambda output, label: output * label > 0)` is the test accuracy for labels of +-1.

    Args:
        function: Of one sample. It may return any pytree of arrays.
        samples: "test" or "validation" for held-out examples, or "training" for those of
            `train_loss`.
    """

    function: Callable[[PyTree, Array], PyTree]
    samples: Literal["test", "validation", "training"] = eqx.field(static=True, default="test")

    def __check_init__(self) -> None:
        check_choice("samples", self.samples, ("test", "validation", "training"))

    def __call__(self, output: PyTree, label: PyTree) -> PyTree:
        return self.function(output, label)


class TestLoss(eqx.Module):
    """Another task's test loss, as an observable of `evolve` or `train`.

    `TestLoss(task)` scores a run of `task.twin()` on the real test examples.

    Args:
        task: A task on a `Dataset` that has test examples.
        chunk_size: Examples to evaluate at once.
    """

    __test__ = False  # Or pytest would collect it from a user's test file.
    task: Task
    chunk_size: int = eqx.field(static=True, default=4096, kw_only=True)

    def __check_init__(self) -> None:
        if getattr(self.task.data, "held_out", None) is None:
            raise ValueError("TestLoss needs a task on a hf.Dataset with test=(x_test, y_test).")

    def __call__(self, model: PyTree) -> Float[Array, ""]:
        losses = eqx.Partial(self.task.losses, model)
        return chunked_map(losses, self.task.data.held_out, self.chunk_size).mean()


class FunctionStep(eqx.Module):
    """The step in function space, as an observable of `train` and `evolve`.

    For each leaf, it is the root mean square change of the outputs that the leaf's update alone
    causes, to first order. Each leaf costs one Jacobian-vector product. BatchNorm takes the
    statistics of `inputs`, and dropout has one mask for all steps.

    Args:
        inputs: Examples along axis 0, such as `task.examples(key, 128).x`.
        by_leaf: Otherwise it is one number, for the whole update.
    """

    inputs: PyTree
    by_leaf: bool = eqx.field(static=True, default=True)

    def __call__(self, model: PyTree, *, point: TrainingPoint, update: PyTree) -> PyTree:
        names, leaves, structure = flatten_named(point.parameters)
        changes = [x.astype(leaf.dtype) for x, leaf in zip(jax.tree.leaves(update), leaves)]

        def size_of(moving: list[int]) -> Array:
            def outputs(*moved: Array) -> PyTree:
                own = dict(enumerate(leaves)) | dict(zip(moving, moved))
                return outputs_at(point, structure.unflatten(own.values()), self.inputs)

            change = jvp(outputs, [leaves[i] for i in moving], [changes[i] for i in moving])[1]
            entries = ravel_pytree(change)[0]
            return jnp.linalg.norm(entries) / entries.size**0.5

        if self.by_leaf:
            return {name: size_of([i]) for i, name in enumerate(names)}
        return size_of(list(range(len(leaves))))


def outputs_at(point: TrainingPoint, parameters: PyTree, x: PyTree) -> PyTree:
    """`point.outputs`. Under `train`, the model is called on one example at a time."""
    if point.outputs is not None:
        return point.outputs(parameters, x)
    return jax.vmap(lambda x: point.rebuild(parameters)(x))(x)


def means_over(observables: Observables, samples: str) -> dict[str, Callable]:
    """The `SampleMean`s over one kind of samples."""
    pairs = observables.items()
    return {name: f for name, f in pairs if isinstance(f, SampleMean) and f.samples == samples}


def of_model(observables: Observables) -> Observables:
    """The observables that take a model."""
    return {name: f for name, f in observables.items() if not isinstance(f, SampleMean)}
