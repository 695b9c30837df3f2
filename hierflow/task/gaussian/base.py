"""What the Gaussian kinds of data share: they can be read through a model's first layer."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..._core.trees import replaced
from ..calling import Learner
from ..checks import outputs_on
from ..data.drawn import AbstractDrawnData
from .reader import Reader, find_reader


class AbstractGaussianData(AbstractDrawnData):
    """Within a task, such data know the model's first layer and type.

    A sample's loss then depends only on `h = W x`, on `k` coordinates `z` or a class, and on
    `noisy` standard normals that make up its label noise.
    """

    _reader: Reader | None = eqx.field(default=None, repr=False, kw_only=True)
    _obstacle: str | None = eqx.field(default=None, static=True, repr=False, kw_only=True)
    dtype: Any = eqx.field(default=None, static=True, repr=False, kw_only=True)

    @property
    def k(self) -> int:
        """The number of coordinates that the teacher reads."""
        return 0

    @property
    def noisy(self) -> int:
        """How many standard normals make up the label noise of a sample."""
        return 0

    @property
    def axes(self) -> tuple[int, int, int]:
        """The lengths of `h`, `z` and the label noise."""
        return self.reader.width, self.k, self.noisy

    @abc.abstractmethod
    def label(self, z: Array, noise: Float[Array, " noisy"]) -> Array:
        """The label of a sample."""

    @property
    def has_first_layer(self) -> bool:
        return self._reader is not None

    @property
    def reader(self) -> Reader:
        """The model's first layer."""
        return self.require_first_layer("This computation")

    def require_first_layer(self, user: str) -> Reader:
        if self._reader is not None:
            return self._reader
        if self._obstacle is not None:
            raise ValueError(f"{user} cannot take {self._obstacle}. Use hf.Simulate() on samples.")
        raise ValueError(
            f"{user} needs a model that reads x only through first_layer, as h = W x, with a "
            "trainable W in float32 or float64. A skip connection from x, a convolution, a norm of "
            "x, or a constraint on W or another use of it breaks that form. hf.Simulate() takes "
            "any model on a finite number of samples."
        )

    def without_first_layer(self, obstacle: str) -> Self:
        """The same data, for a task in which the theory must refuse `obstacle`."""
        return replaced(self, _reader=None, _obstacle=obstacle)

    def dtype_for(self, parameters: PyTree) -> jnp.dtype:
        return self.dtype

    def _input_dtype(self, learner: Learner, places: tuple[int, ...] | None) -> jnp.dtype:
        """That of the first layer, if it is known."""
        leaves = jax.tree.leaves(learner.parameters, is_leaf=lambda node: node is None)
        return super().dtype_for([leaves[i] for i in places or range(len(leaves))])

    def _read_by(self, learner: Learner, places: tuple[int, ...] | None, shape: tuple) -> Self:
        """The same data, with the first layer through which this model reads inputs of `shape`."""
        x = jax.ShapeDtypeStruct(shape, self._input_dtype(learner, places))
        outputs_on(learner, x)
        obstacle = learner.call.special
        reader = None if obstacle else find_reader(learner.parameters, learner.rebuild, places, x)
        return replaced(self, _reader=reader, _obstacle=obstacle, dtype=x.dtype)
