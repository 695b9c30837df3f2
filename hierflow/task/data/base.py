"""What a kind of data is: it gives each step's batch, and the examples that are held out."""

import abc
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._core.checks import check_count
from ..calling import Learner


class Examples(NamedTuple):
    """Inputs and their labels, with the examples along axis 0."""

    x: PyTree
    y: PyTree


class AbstractData(eqx.Module):
    """What `Task` takes as `data`. A kind of your own needs only `batch`.

    `held` is what `begin` gave for the run. `key` is a new one at each step of each run.
    """

    def begin(self, key: PRNGKeyArray, test_samples: int) -> PyTree:
        """The arrays that a run draws once, such as `test_samples` examples to test on."""
        return None

    @abc.abstractmethod
    def batch(self, held: PyTree, step: Array, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        """`(x, y)` on which this step trains."""

    def unseen(self, held: PyTree) -> dict[str, tuple[PyTree, PyTree]]:
        """The examples of the "test" loss and of the "validation" loss, if there are any."""
        return {}

    def training_samples(self, held: PyTree, step: Array, key: PRNGKeyArray) -> tuple:
        """All the examples from which `batch` picks."""
        return self.batch(held, step, key)

    def draw(self, key: PRNGKeyArray, count: int) -> Examples:
        """At most `count` examples like those of training."""
        batch = Examples(*self.batch(self.begin(key, 1), jnp.int32(0), key))
        return jax.tree.map(lambda array: array[:count], batch)

    # The rest lets the built-in kinds answer what other code would have to tell by their type.

    @property
    def known(self) -> list[Examples]:
        """The examples that exist before any run, whose labels can be checked at once."""
        return []

    @property
    def scores_all_samples(self) -> bool:
        """Whether `train_loss` is on all the `training_samples`, and not on the step's batch."""
        return False

    @property
    def is_population(self) -> bool:
        """Whether training is on the expected loss, with no samples."""
        return False

    @property
    def has_first_layer(self) -> bool:
        """Whether the data are Gaussian, and the task's model reads them only as `W x`."""
        return False

    @property
    def labelling(self) -> dict[str, Any]:
        """The arguments of `Task` that other data of this kind take over."""
        return {}

    def require_first_layer(self, user: str) -> Any:
        """The model's first layer. Without one, `user` refuses the task."""
        raise ValueError(
            f"{user} needs hf.Gaussian or hf.Mixture data, but this task has a "
            f"{type(self).__name__}. Use hf.Simulate(), or for a hf.Dataset give it task.twin()."
        )

    def for_learner(self, learner: Learner, first_layer: Any, **labelling: Any) -> Self:
        """These data as part of a task."""
        if labelling:
            raise ValueError(
                f"A {type(self).__name__} has its own labels, so it takes no {min(labelling)}."
            )
        return self

    def dtype_for(self, parameters: PyTree) -> jnp.dtype:
        """The type of the losses, and of inputs that are drawn for a model."""
        return jnp.finfo(jnp.result_type(jnp.float32, *jax.tree.leaves(parameters))).dtype

    def draw_frame(self, key: PRNGKeyArray) -> PyTree:
        """What a run draws of the problem itself, the same under every method."""
        return None

    def in_frame(self, frame: PyTree) -> Self:
        """The data of the run that drew this frame."""
        return self

    def weighted(self, held: PyTree, model: PyTree) -> dict[str, tuple[Examples, Array | None]]:
        """`unseen`, with weights where the examples are chosen to suit the model."""
        return {name: (Examples(*examples), None) for name, examples in self.unseen(held).items()}

    def for_tuning(self, key: PRNGKeyArray) -> Self:
        """The same with a validation set, if all runs share their test examples."""
        return self


def checked_batch_size(batch_size: int | None, samples: int, reuse: bool) -> int | None:
    """The size of a minibatch, or `None` where a step takes all samples."""
    if batch_size is None:
        return None
    batch_size = check_count("batch_size", batch_size)
    if not reuse:
        raise ValueError(
            "batch_size picks minibatches from reused samples. For fresh batches, samples is "
            "already the size of each."
        )
    if batch_size > samples:
        raise ValueError(f"batch_size is {batch_size}, but there are {samples} samples.")
    return None if batch_size == samples else batch_size
