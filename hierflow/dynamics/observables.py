"""Observables that optimizer papers plot. Each gives one value per block, keyed by its path."""

from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, Float, PyTree

from .._core.checks import check_choice, leading_size
from .._core.chunks import chunked_sum
from .._core.jaxlib import in_turn
from .._core.parameters import split_parameters
from .._core.trees import named_leaves
from .objectives import FixedData, Loss, squared_error

Source = Literal["weights", "gradient", "update"]


class AbstractBlockObservable(eqx.Module):
    of: Source = eqx.field(static=True, default="weights")

    def __check_init__(self) -> None:
        check_choice("of", self.of, ("weights", "gradient", "update"))

    def _blocks(self, model: PyTree, gradient: PyTree, update: PyTree) -> dict[str, Array]:
        tree = {"weights": model, "gradient": gradient, "update": update}[self.of]
        if tree is None:
            raise ValueError(f"This observable needs {self.of}=, which the drivers pass to it.")
        leaves = named_leaves(split_parameters(tree)[0] if self.of == "weights" else tree)
        leaves = {name: x for name, x in leaves.items() if eqx.is_inexact_array(x)}
        return {name: x.astype(jnp.result_type(x, jnp.float32)) for name, x in leaves.items()}


class Norms(AbstractBlockObservable):
    """The Euclidean norm of each leaf of the "weights", the "gradient" or the "update"."""

    def __call__(self, model: PyTree, *, gradient: PyTree = None, update: PyTree = None) -> dict:
        blocks = self._blocks(model, gradient, update)
        return {name: jnp.linalg.norm(block.ravel()) for name, block in blocks.items()}


class SingularValues(AbstractBlockObservable):
    """The falling singular values of each 2-D leaf of the "weights", "gradient" or "update"."""

    def __call__(self, model: PyTree, *, gradient: PyTree = None, update: PyTree = None) -> dict:
        blocks = self._blocks(model, gradient, update)
        return {name: in_turn(jnp.linalg.svdvals, x) for name, x in blocks.items() if x.ndim == 2}


class EffectiveRank(AbstractBlockObservable):
    """`exp(-sum p log p)` with `p = s / sum(s)` for each 2-D leaf, after Roy and Vetterli (2007).

    It is `r` for `r` equal singular values, and zero for a zero matrix.
    """

    def __call__(self, model: PyTree, *, gradient: PyTree = None, update: PyTree = None) -> dict:
        spectra = SingularValues(self.of)(model, gradient=gradient, update=update)

        def rank(s: Array) -> Array:
            return jnp.where(s[0] == 0, 0, jnp.exp(entr(s / s.sum()).sum()))

        return {name: rank(values) for name, values in spectra.items()}


class HeldOutLoss(eqx.Module):
    """The mean loss on data that training does not see, `chunk_size` examples at a time.

    `data` and `loss` are as in `FixedData`.
    """

    objective: FixedData
    chunk_size: int | None = eqx.field(static=True)

    def __init__(
        self, data: tuple[Any, ...], loss: Loss = squared_error, *, chunk_size: int | None = None
    ) -> None:
        self.objective, self.chunk_size = FixedData(data, loss), chunk_size

    def __call__(self, model: PyTree) -> Float[Array, ""]:
        data, loss = self.objective.data, self.objective.loss

        def total(chunk: tuple) -> Array:
            return loss(model, *chunk) * leading_size("data", chunk)

        return chunked_sum(total, data, self.chunk_size) / leading_size("data", data)
