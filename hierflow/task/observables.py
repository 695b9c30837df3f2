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
from .._core.gaussian import weighted_mean
from .._core.stepping import TrainingPoint
from .._core.trees import flatten_named
from .gaussian.batches import Batch
from .method import Observables
from .task import Task


class SampleMean(eqx.Module):
    """The mean of `function(output, label)` over samples, as an observable of `evolve`.

    `SampleMean(lambda output, label: output * label > 0)` is the test accuracy for labels of +-1.

    Args:
        function: Of one sample. It may return any pytree of arrays.
        samples: "test" for new inputs, or "training" for those of `train_loss`.
    """

    function: Callable[[PyTree, Array], PyTree]
    samples: Literal["test", "training"] = eqx.field(static=True, default="test")

    def __check_init__(self) -> None:
        check_choice("samples", self.samples, ("test", "training"))

    def __call__(
        self, task: Task, fixed: PyTree, head: PyTree, batch: Batch, weights: Array | None
    ) -> PyTree:
        """From the fields `h` of a model with a first layer."""

        def one(h: Array, z: Array, noise: Array) -> PyTree:
            return self.function(task.output(fixed, head, h), task.label(z, noise))

        values = jax.vmap(one, in_axes=-1, out_axes=-1)(*batch)
        return weighted_mean(jax.tree.map(lambda x: x.astype(task.dtype), values), weights)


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
        one = jax.vmap(lambda x, y: self.task.score(model(x), y))
        return chunked_map(
            lambda chunk: one(*chunk), self.task.data.held_out, self.chunk_size
        ).mean()


class FunctionStep(eqx.Module):
    """The step in function space, as an observable of `train` and `evolve`.

    For each leaf, it is the root mean square change of the outputs that the leaf's update alone
    causes, to first order. Each leaf costs one Jacobian-vector product.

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
                parameters = structure.unflatten(own.values())
                return jax.vmap(lambda x: point.rebuild(parameters)(x))(self.inputs)

            change = jax.jvp(outputs, [leaves[i] for i in moving], [changes[i] for i in moving])[1]
            entries = ravel_pytree(change)[0]
            return jnp.linalg.norm(entries) / entries.size**0.5

        if self.by_leaf:
            return {name: size_of([i]) for i, name in enumerate(names)}
        return size_of(list(range(len(leaves))))


def means_over(observables: Observables, samples: str) -> dict[str, SampleMean]:
    """The `SampleMean`s over one kind of samples."""
    pairs = observables.items()
    return {name: f for name, f in pairs if isinstance(f, SampleMean) and f.samples == samples}


def of_model(observables: Observables) -> Observables:
    """The observables that take a model."""
    return {name: f for name, f in observables.items() if not isinstance(f, SampleMean)}
