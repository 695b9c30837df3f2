"""Examples that each run draws for itself, once or at every step."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._core.checks import check_count
from ..._core.jaxlib import factorising_in_turn
from ..._core.random import step_rows, take_rows
from .base import AbstractData, Examples, checked_batch_size


class Held(NamedTuple):
    """The samples that one run keeps for itself, and the key of their order."""

    training: Examples | None
    test: Examples
    key: PRNGKeyArray


class AbstractDrawnData(AbstractData):
    """`samples` examples from `draw`, for each step or, with `reuse`, for all of a run's."""

    samples: eqx.AbstractVar[int | None]
    reuse: eqx.AbstractVar[bool]
    batch_size: eqx.AbstractVar[int | None]

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, count: int) -> Examples:
        """`count` independent examples."""

    def begin(self, key: PRNGKeyArray, test_samples: int) -> Held:
        training_key, test_key = jax.random.split(key)
        training = self.draw(training_key, self.samples or 0) if self.reuse else None
        return Held(training, self.draw(test_key, test_samples), key)

    def batch(self, held: Held, step: Array, key: PRNGKeyArray) -> Examples:
        return take_rows(self.training_samples(held, step, key), self.rows(held.key, step, key))

    def unseen(self, held: Held) -> dict:
        return {"test": held.test}

    def training_samples(self, held: Held, step: Array, key: PRNGKeyArray) -> Examples:
        return held.training or self.draw(key, self.samples or 0)

    @property
    def scores_all_samples(self) -> bool:
        return self.batch_size is not None

    def rows(
        self, run_key: PRNGKeyArray, step: Array, key: PRNGKeyArray, copies: int = 1
    ) -> Array | None:
        """The indices of one step's samples among those of all copies, or `None` for all."""
        if self.samples is None or self.batch_size is None:
            return None
        order: Any = getattr(self, "order", "random")
        return step_rows(order, run_key, step, key, copies * self.samples, copies * self.batch_size)


class Sampler(AbstractDrawnData):
    """Examples from a function of your own.

    Args:
        draw: `draw(key)` gives one `(x, y)`, in JAX.
        samples: The size of each fresh batch, or with `reuse` of each run's data set.
        reuse: Whether every step uses the same samples.
        batch_size: As in `Gaussian`.
    """

    function: Callable[[PRNGKeyArray], tuple[PyTree, PyTree]]
    samples: int = eqx.field(static=True)
    reuse: bool = eqx.field(static=True)
    batch_size: int | None = eqx.field(static=True)

    def __init__(
        self,
        draw: Callable[[PRNGKeyArray], tuple[PyTree, PyTree]],
        samples: int = 256,
        reuse: bool = False,
        *,
        batch_size: int | None = None,
    ) -> None:
        drawn = eqx.filter_eval_shape(draw, jax.random.key(0)) if callable(draw) else draw
        if not callable(draw) or not isinstance(drawn, tuple | list) or len(drawn) != 2:
            raise TypeError(f"draw(key) must give one pair (x, y), but it gives {drawn!r}.")
        self.function, self.samples, self.reuse = draw, check_count("samples", samples), bool(reuse)
        self.batch_size = checked_batch_size(batch_size, self.samples, self.reuse)

    def draw(self, key: PRNGKeyArray, count: int) -> Examples:
        one = factorising_in_turn(self.function)
        return Examples(*jax.vmap(one)(jax.random.split(key, count)))
