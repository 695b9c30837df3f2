"""Optimizers that differ only in how they step a matrix."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PyTree

from ... import optim
from ..._core.checks import check_count, check_positive, is_traced
from ..._core.signatures import named
from ...optim.layout import Layout, MatrixView
from ...optim.leaves import flatten, is_absent
from ...optim.plan import plan_leaves
from . import wrappers
from .factories import Factory, built, names_steps
from .wrappers import Optimizer


class PerRow(optax.GradientTransformationExtraArgs):
    """An optimizer whose rate is the length of a row's step. Tables say so."""


class Aids(eqx.Module):
    """The helps that every optimizer in a fair comparison gets alike.

    Each rule maps a rate, and a `weight_decay` if that is tuned, to an Optax optimizer. For `adam`,
    `muon`, `shampoo` and `soap` the rate is about the length of one row's step, whatever the shape
    of the matrix. For `sgd` and `adamw` it is Optax's.

    Args:
        momentum: Of all of them. It is Adam's `b1`.
        nesterov: Whether they look ahead. Shampoo and SOAP cannot.
        clip: The gradient's global norm is clipped to this. `None` leaves it.
        decay_steps: The rate falls to zero as a cosine over this many steps. `None` holds it.
        vectors: One optimizer for the leaves that are no matrices, whatever steps the matrices.
            `None` leaves them to each optimizer.
        hold_steps: The decay begins only after this many steps.
        warmup_steps: The rate is also multiplied by a share that rises to one in this many steps.
        layout: Which leaves are matrices and along which axes, as in `hf.muon`.
        exclude: Paths of matrices that count as vectors, such as embeddings, as in `hf.muon`.
        weight_decay: Each step takes the rate times this off the parameters, as in `optax.adamw`.
    """

    momentum: float = eqx.field(static=True, default=0.9)
    nesterov: bool = eqx.field(static=True, default=False)
    clip: float | None = eqx.field(static=True, default=1.0)
    decay_steps: int | None = eqx.field(static=True, default=None)
    vectors: Optimizer | None = None
    hold_steps: int = eqx.field(static=True, default=0, kw_only=True)
    warmup_steps: int | None = eqx.field(static=True, default=None, kw_only=True)
    layout: Layout = eqx.field(default="equinox", kw_only=True)
    exclude: Sequence[str] = eqx.field(default=(), kw_only=True)
    weight_decay: float = eqx.field(static=True, default=0.0, kw_only=True)

    def __check_init__(self) -> None:
        if not 0 <= self.momentum < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, but it is {self.momentum}.")
        if self.clip is not None:
            check_positive("clip", self.clip)
        if self.decay_steps is not None:
            check_count("decay_steps", self.decay_steps)
        check_positive("weight_decay", self.weight_decay, allow_zero=True)
        check_count("hold_steps", self.hold_steps, 0)
        if self.warmup_steps is not None:
            check_count("warmup_steps", self.warmup_steps)

    def sgd(self, rate: ArrayLike, *, weight_decay: ArrayLike | None = None) -> Optimizer:
        """Gradient descent."""
        return self._aided(self._sgd(rate), rate, weight_decay, per_row=False)

    def adamw(self, rate: ArrayLike, weight_decay: ArrayLike | None = None) -> Optimizer:
        """`optax.adamw`."""
        return self._aided(self._adam(rate), rate, weight_decay, per_row=False)

    def adam(self, rate: ArrayLike, *, weight_decay: ArrayLike | None = None) -> Optimizer:
        """Adam."""
        return self._aided(self._per_row(self._adam(rate)), rate, weight_decay)

    def muon(
        self, rate: ArrayLike, power: ArrayLike = 0.0, *, weight_decay: ArrayLike | None = None
    ) -> Optimizer:
        """`hf.muon`."""
        return self._aided(self._muon(rate, power), rate, weight_decay)

    def shampoo(self, rate: ArrayLike, *, weight_decay: ArrayLike | None = None) -> Optimizer:
        """`hf.optim.shampoo`."""
        return self._aided(self._preconditioned(optim.shampoo, rate), rate, weight_decay)

    def soap(self, rate: ArrayLike, *, weight_decay: ArrayLike | None = None) -> Optimizer:
        """`hf.optim.soap`."""
        return self._aided(self._preconditioned(optim.soap, rate), rate, weight_decay)

    def standard(self, powers: Mapping[str, float]) -> dict[str, Factory]:
        """SGD, Adam, and Muon at the named powers, by name.

        All share one compiled program, at the price of somewhat slower steps.
        """
        choices = {"SGD": (0, 0.0), "Adam": (1, 0.0)} | {name: (2, a) for name, a in powers.items()}
        return {
            name: eqx.Partial(self._chosen, jnp.asarray(index), jnp.asarray(power, float))
            for name, (index, power) in choices.items()
        }

    def own(self, factory: Factory) -> Factory:
        """Your function of the rate, such as `optax.lion`, with the clipping, decay and vectors.

        Its momentum is its own. The decay lowers the rate that the factory is given, so SAM,
        lookahead, line searches and schedule-free optimizers keep their meaning. Of several
        settings only `learning_rate` is lowered, and of a row its first entry. A factory that does
        not name `weight_decay` gets decoupled decay added to its steps.
        """
        return eqx.Partial(self._own_with_steps if names_steps(factory) else self._own, factory)

    def around(self, optimizer: Optimizer) -> Optimizer:
        """As `own`, for an optimizer that is already built. The decay then scales its steps."""
        if self._is_scheduled:
            optimizer = wrappers.with_decaying_steps(optimizer, self._share, self.decay_steps)
        return self._with_vectors_and_clipping(optimizer)

    def _aided(
        self, optimizer: Optimizer, rate: Any, weight_decay: ArrayLike | None, per_row: bool = True
    ) -> Optimizer:
        aided = self.around(self._shrinking(optimizer, rate, weight_decay))
        return PerRow(*aided) if per_row else aided  # type: ignore[arg-type]

    def _shrinking(
        self, optimizer: Optimizer, rate: Any, weight_decay: ArrayLike | None
    ) -> Optimizer:
        weight_decay = self.weight_decay if weight_decay is None else weight_decay
        if isinstance(weight_decay, int | float) and not weight_decay:
            return optimizer
        if callable(rate):
            raise TypeError("With weight decay, give Aids a number as the rate, and decay_steps.")
        return wrappers.with_weight_decay(optimizer, jnp.ravel(jnp.asarray(rate))[0] * weight_decay)

    def _own_with_steps(
        self, factory: Factory, rate: ArrayLike, *, steps: int, **settings: Any
    ) -> Optimizer:
        return self._own(factory, rate, steps=steps, **settings)

    def _own(self, factory: Factory, rate: ArrayLike, **settings: Any) -> Optimizer:
        has_own_decay = bool(named(factory, {"weight_decay": None}, 0))
        if has_own_decay and self.weight_decay:
            settings.setdefault("weight_decay", self.weight_decay)
        weight_decay = 0 if has_own_decay else settings.pop("weight_decay", None)

        def at(rate: ArrayLike) -> Optimizer:
            optimizer = built(factory, {"learning_rate": rate, **settings} if settings else rate)
            return self._shrinking(optimizer, rate, weight_decay)

        if not self._is_scheduled:
            return self._with_vectors_and_clipping(at(rate))
        decaying = wrappers.with_decaying_rate(at, rate, self._share, self.decay_steps)
        return self._with_vectors_and_clipping(decaying)

    def _with_vectors_and_clipping(self, optimizer: Optimizer) -> Optimizer:
        if (vectors := self.vectors) is not None:
            if self._is_scheduled:
                vectors = wrappers.with_decaying_steps(vectors, self._share, self.decay_steps)
            optimizer = wrappers.with_own_vectors(optimizer, vectors, self._is_matrix)
        return optimizer if self.clip is None else wrappers.clipped(optimizer, self.clip)

    @property
    def _is_scheduled(self) -> bool:
        return self.decay_steps is not None or self.warmup_steps is not None

    def _share(self, count: ArrayLike) -> ArrayLike:
        """Of the full rate, after `count` steps."""
        share: ArrayLike = 1.0
        if self.decay_steps is not None:
            cosine = optax.cosine_decay_schedule(1, self.decay_steps)
            share = cosine(jnp.maximum(count - self.hold_steps, 0))
        if self.warmup_steps is not None:
            share *= jnp.minimum(1, (count + 1) / self.warmup_steps)
        return share

    @property
    def _looks_ahead(self) -> bool:
        return self.nesterov and self.momentum > 0

    def _sgd(self, rate: ArrayLike) -> Optimizer:
        return optax.sgd(rate, self.momentum or None, self._looks_ahead)

    def _adam(self, rate: ArrayLike) -> Optimizer:
        return optax.adam(rate, self.momentum, nesterov=self._looks_ahead)

    def _muon(self, rate: ArrayLike, power: ArrayLike) -> Optimizer:
        # The rows of a tall polar factor are shorter than one, and "width" makes up for that.
        return optim.muon(
            rate,
            power,
            momentum=self.momentum or None,
            nesterov=self._looks_ahead,
            layout=self.layout,
            exclude=self.exclude,
            scaling="width",
        )

    def _preconditioned(self, factory: Factory, rate: ArrayLike) -> Optimizer:
        if self._looks_ahead:
            raise ValueError(
                "Shampoo and SOAP have no Nesterov momentum, so an equal comparison with them "
                "needs nesterov=False."
            )
        optimizer = factory(rate, momentum=self.momentum, layout=self.layout, exclude=self.exclude)
        return self._per_row(optimizer)

    def _per_row(self, optimizer: Optimizer) -> Optimizer:
        """From entries of about the size of the rate to rows of that length."""

        def shorten(steps: PyTree, params: PyTree) -> PyTree:
            _, leaves, structure = flatten(steps)
            pairs = zip(leaves, self._views(steps))
            return structure.unflatten(x / view.inputs**0.5 if view else x for x, view in pairs)

        return optax.chain(optimizer, optax.stateless(shorten))

    def _chosen(
        self, index: Array, power: Array, rate: ArrayLike, *, weight_decay: ArrayLike | None = None
    ) -> Optimizer:
        """One of three rules, picked by an array. The state has room for all of them."""
        rules = [self._sgd(rate), self._per_row(self._adam(rate)), self._muon(rate, power)]

        def init(params: PyTree) -> list:
            return [rule.init(params) for rule in rules]

        def update(gradient: PyTree, states: list, params: PyTree = None) -> tuple:
            def branch(i: int) -> tuple:
                steps, state = rules[i].update(gradient, states[i], params)
                return optax.tree.cast_like(steps, gradient), [*states[:i], state, *states[i + 1 :]]

            return jax.lax.switch(index, [functools.partial(branch, i) for i in range(len(rules))])

        chosen = optax.GradientTransformation(init, update)  # type: ignore[arg-type]
        return self._aided(chosen, rate, weight_decay, not is_traced(index) and bool(index))

    def _is_matrix(self, tree: PyTree) -> PyTree[bool]:
        _, leaves, structure = flatten(tree)
        pairs = zip(leaves, self._views(tree))
        return structure.unflatten(x if is_absent(x) else view is not None for x, view in pairs)

    def _views(self, tree: PyTree) -> list[MatrixView | None]:
        """How each leaf is a matrix, or `None` for a vector."""

        def under(layout: Layout) -> list[MatrixView | None]:
            return [leaf.view for leaf in plan_leaves(tree, layout, None, self.exclude)]

        try:
            return under(self.layout)
        except ValueError:
            if self.layout != "equinox":
                raise
        # Muon refuses a leaf of three or more axes that is in no known layer. The other rules need
        # no layout, and take it as a stack of matrices.
        return under(optim.Axes(inputs=-1, outputs=-2))
