"""What Muon, Shampoo and SOAP share: a rate, weight decay, and another optimizer for vectors."""

import abc
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from .._core.stepping import OnSchedule, update_part
from .leaves import flatten, is_absent
from .plan import Leaf
from .settings import Moment, Scheduled, Setting, check_not_negative, evaluate, is_known
from .spectral import working_dtype


class AbstractMatrixOptimizer(eqx.Module):
    """A subclass finds a direction for each leaf that it steps. `muon` documents the fields."""

    learning_rate: Scheduled
    weight_decay: Scheduled | None
    vector_optimizer: optax.GradientTransformation | None

    def __check_init__(self) -> None:
        check_not_negative("learning_rate", self.learning_rate)
        if self.weight_decay is not None:
            check_not_negative("weight_decay", self.weight_decay)
        other = self.vector_optimizer
        if other is not None and not (hasattr(other, "init") and hasattr(other, "update")):
            raise TypeError(
                "vector_optimizer must be an Optax optimizer, like optax.adam(1e-3), but it is "
                f"{other!r}."
            )

    @abc.abstractmethod
    def plan(self, tree: PyTree) -> list[Leaf]:
        """The treatment of each leaf."""

    def clock_of(self, leaf: Leaf) -> tuple[str, Setting]:
        """The option that multiplies a leaf's step, by name and value."""
        return "clocks", 1.0

    @property
    def _schedule_mark(self) -> OnSchedule | None:
        return OnSchedule() if callable(self.learning_rate) else None

    def _is_own(self, leaf: Leaf) -> bool:
        """Whether this optimizer steps the leaf itself, rather than the vector optimizer."""
        return leaf.trained and (leaf.view is not None or self.vector_optimizer is None)

    def _zero_buffers(self, plan: list[Leaf], params: PyTree) -> PyTree:
        own = _keep(plan, params, self._is_own)
        return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, working_dtype(leaf)), own)

    def _init_vectors(self, plan: list[Leaf], params: PyTree) -> optax.OptState:
        other = self.vector_optimizer
        return None if other is None else other.init(_vectors_of(plan, params))

    def _descend(
        self,
        plan: list[Leaf],
        directions: dict[int, Array],
        moment: Moment,
        vectors: optax.OptState,
        extra_args: dict,
    ) -> tuple[PyTree, optax.OptState]:
        """The update from the `directions` by position, and the vector optimizer's next state."""
        structure, other = flatten(moment.gradient)[2], self.vector_optimizer
        steps: list = [None] * len(plan)
        if other is not None:
            part, (_, gradient, params) = functools.partial(_vectors_of, plan), moment
            of_vectors, vectors = update_part(other, part, gradient, vectors, params, extra_args)
            steps = structure.flatten_up_to(of_vectors)
        decay, weights = self.weight_decay, None
        if decay is not None and moment.params is not None:
            weights = structure.flatten_up_to(moment.params)
        elif decay is not None and not (is_known(decay) and decay == 0):
            raise ValueError("weight_decay needs the parameters: pass them to update(), as params.")
        for i, direction in directions.items():
            dtype = direction.dtype
            if decay is not None and weights and plan[i].view:
                share = evaluate("weight_decay", decay, moment, dtype)
                direction += share * jnp.asarray(weights[i], dtype)
            steps[i] = -evaluate("learning_rate", self.learning_rate, moment, dtype) * direction

        def finish(leaf: Leaf, step: Array) -> Array:
            if not leaf.trained:
                return _no_update(leaf.value)
            clock = evaluate(*self.clock_of(leaf), moment, working_dtype(leaf.value), leaf.value)
            return (clock * jnp.asarray(step, clock.dtype)).astype(jnp.result_type(leaf.value))

        return structure.unflatten(map(finish, plan, steps)), vectors


def _keep(plan: list[Leaf], tree: PyTree, is_kept: Callable[[Leaf], bool]) -> PyTree:
    """The tree with `None` in place of each leaf that is not kept."""
    _, leaves, structure = flatten(tree)
    pairs = zip(leaves, map(is_kept, plan))
    return structure.unflatten(x if kept or is_absent(x) else None for x, kept in pairs)


def _vectors_of(plan: list[Leaf], tree: PyTree) -> PyTree:
    """The part of `tree` that a vector optimizer sees."""
    return _keep(plan, tree, lambda leaf: leaf.trained and leaf.view is None)


def _no_update(gradient: PyTree) -> PyTree:
    """Integer leaves stay as they are. JAX gives them gradients of a dtype that cannot be added."""
    if not eqx.is_array(gradient):
        return gradient
    return jnp.zeros(gradient.shape, bool if gradient.dtype == jax.float0 else gradient.dtype)
