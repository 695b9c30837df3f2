"""Calling an Optax optimizer on weights that are held in orthonormal coordinates.

A closure never forms the `d` columns of `W`. It holds their coordinates in a basis of the few
directions that training has visited. An optimizer that commutes with rotations of the input cannot
tell the two apart, once the coordinates are padded with zeros to `d` columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._core.jaxlib import factorising_in_turn
from .._core.linalg import dot
from .._core.matrices import row_basis
from .._core.results import Status
from .._core.stepping import Slope, Stepper
from .._core.trees import path_name
from ..task.gaussian.reader import Reader

_COUNTERS = ("count", "step")
"""The names under which optimizers keep the step that their schedules read."""


class Iterate(NamedTuple):
    """The parameters and the optimizer's state.

    Attributes:
        rows: `W` in white coordinates, and below it the `s` rows of the optimizer's state that
            have one entry per column of `W`, such as a momentum.
        others: The other arrays of that state.
    """

    rows: Float[Array, "m+s coordinates"]
    head: PyTree
    others: list[Array]

    def widened(self, count: int) -> "Iterate":
        """The same rows, with `count` more coordinates that are zero."""
        return self._replace(rows=jnp.pad(self.rows, ((0, 0), (0, count))))


class Gradient(NamedTuple):
    """A step's loss and its gradients."""

    loss: Float[Array, ""]
    of_weights: Float[Array, "m coordinates"]
    of_head: PyTree


class StateLayout(NamedTuple):
    """Where the arrays of an optimizer's state go in an `Iterate`.

    Attributes:
        axes: For each array, the axis that runs over the columns of `W`, if it has one.
        counters: The positions in `Iterate.others` of the step counts.
        rows: The number `s` of rows that the arrays with such an axis fill.
        only_counts: Whether the state holds nothing but step counts and statuses.
        eps: The rounding of the least precise array that has such an axis.
    """

    axes: tuple[int | None, ...]
    counters: tuple[int, ...]
    rows: int
    only_counts: bool
    eps: float

    @classmethod
    def of(cls, state: PyTree, wider: PyTree, columns: int) -> "StateLayout":
        """From the shapes of the state at the user's count of columns, and at one more."""
        axes: list[int | None] = []
        counters, rows, only_counts, eps = [], 0, True, 0.0
        marks = jax.tree.map(
            lambda node: Status(True, True) if isinstance(node, Status) else False,  # type: ignore[arg-type]
            state,
            is_leaf=lambda node: isinstance(node, Status),
        )
        leaves = jax.tree.leaves_with_path(state), jax.tree.leaves(wider), jax.tree.leaves(marks)
        for (path, leaf), wide, in_status in zip(*leaves):
            grown = [axis for axis, (a, b) in enumerate(zip(leaf.shape, wide.shape)) if a != b]
            if [leaf.shape[axis] for axis in grown] not in ([], [columns]):
                raise no_closure(f"keeps an array of shape {leaf.shape} that mixes the columns")
            is_integer = not leaf.shape and jnp.issubdtype(leaf.dtype, jnp.integer)
            is_count = is_integer and not in_status and path_name(path[-1:]) in _COUNTERS
            if is_count:
                counters.append(axes.count(None))
            only_counts &= is_count or in_status
            axes.append(grown[0] if grown else None)
            if grown:
                rows += leaf.size // columns
            if grown and jnp.issubdtype(leaf.dtype, jnp.floating):
                eps = max(eps, float(jnp.finfo(leaf.dtype).eps))
        return cls(tuple(axes), tuple(counters), rows, only_counts, eps)


class CoordinateStepper(eqx.Module):
    """An optimizer that acts on an `Iterate`.

    Attributes:
        scale: The standard deviation of every input. The optimizer sees `W`, not `scale W`.
        columns: The user's `d`.
    """

    stepper: Stepper
    reader: Reader
    scale: Float[Array, ""]
    columns: int = eqx.field(static=True)
    layout: StateLayout = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        optimizer: optax.GradientTransformation,
        reader: Reader,
        head: PyTree,
        scale: Float[Array, ""],
        columns: int,
    ) -> "CoordinateStepper":
        """Find the layout of the optimizer's state. Nothing is computed."""
        stepper = Stepper(optimizer)

        def first_state(count: int) -> PyTree:
            return stepper.init(reader.join(jnp.zeros((reader.width, count), scale.dtype), head))

        state, wider = (eqx.filter_eval_shape(first_state, n) for n in (columns, columns + 1))
        return cls(stepper, reader, scale, columns, StateLayout.of(state, wider, columns))

    @property
    def height(self) -> int:
        """`m + s`, the rows of an iterate."""
        return self.reader.width + self.layout.rows

    def begin(
        self, weights: Float[Array, "m coordinates"], head: PyTree, key: PRNGKeyArray | None = None
    ) -> Iterate:
        """The first iterate. `key` seeds an optimizer that draws noise for the head."""
        padded, back = self._embed(weights)
        state = self.stepper.init(self.reader.join(padded / self.scale, head), key)
        carried, others = self._pack(state)
        return Iterate(jnp.vstack([weights, *map(back, carried)]), head, others)

    def change(self, now: Iterate, gradient: Gradient) -> Iterate:
        """The updates of `W` and of the head, with the optimizer's next state."""
        padded, back = self._embed(jnp.vstack([now.rows, gradient.of_weights]))
        change = factorising_in_turn(lambda rows: self.on_columns(rows, now, gradient))(padded)
        return change._replace(rows=back(change.rows))

    def step(self, now: Iterate, gradient: Gradient) -> Iterate:
        """The next iterate."""
        return self._apply(now, self.change(now, gradient))

    def step_with_gain(self, now: Iterate, gradient: Gradient) -> tuple[Iterate, Array]:
        """Also the matrix that maps one column of the rows and the gradient to the next rows.

        One column among many changes no inner product of rows, so its next value is linear in it.
        The matrix is the derivative in a column that holds zeros.
        """
        padded, back = self._embed(jnp.vstack([now.rows, gradient.of_weights]))

        def last_column(column: Array) -> tuple[Array, Iterate]:
            change = self.on_columns(padded.at[:, -1].set(column), now, gradient)
            return change.rows[:, -1], change

        gain, change = factorising_in_turn(jax.jacfwd(last_column, has_aux=True))(padded[:, -1])
        m = self.reader.width
        gain = gain.at[:m, :m].add(jnp.eye(m, dtype=gain.dtype))
        return self._apply(now, change._replace(rows=back(change.rows))), gain

    def scored(self, now: Iterate) -> tuple[Float[Array, "m coordinates"], PyTree]:
        """`W` and the head at the evaluation weights, such as a schedule-free average."""
        padded, back = self._embed(now.rows)
        parameters, state = self._as_the_optimizer_sees(padded, now)
        weights, head = self.reader.split(self.stepper.evaluation_weights(parameters, state))
        return back(weights * self.scale), head

    def at_time(self, now: Iterate, time: Array) -> Iterate:
        """The iterate with `time`, which need not be whole, in place of each step count."""
        others = list(now.others)
        for position in self.layout.counters:
            is_whole = jnp.issubdtype(time.dtype, jnp.integer)
            others[position] = time.astype(others[position].dtype) if is_whole else time
        return now._replace(others=others)

    def state_of(self, now: Iterate) -> PyTree:
        """The optimizer's own state, in coordinates."""
        return self._as_the_optimizer_sees(self._embed(now.rows)[0], now)[1]

    def on_columns(
        self, rows: Float[Array, "m+s+m d"], now: Iterate, gradient: Gradient
    ) -> Iterate:
        """`change`, from the iterate's rows and the gradient of `W`, stacked on `d` columns."""
        m = self.reader.width
        slope = Slope(gradient.loss, self.reader.join(rows[-m:] * self.scale, gradient.of_head))
        update, state = self.stepper.update(slope, *self._as_the_optimizer_sees(rows[:-m], now))
        (change, of_head), (carried, others) = self.reader.split(update), self._pack(state)
        return Iterate(jnp.vstack([change * self.scale, *carried], rows.dtype), of_head, others)

    def _apply(self, now: Iterate, change: Iterate) -> Iterate:
        m = self.reader.width
        head = optax.apply_updates(now.head, change.head)
        return Iterate(change.rows.at[:m].add(now.rows[:m]), head, change.others)

    def _embed(self, rows: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The rows on the user's columns, of which the last stays empty, and the way back."""

        def pad(rows: Array) -> Array:
            return jnp.pad(rows, ((0, 0), (0, self.columns - rows.shape[1])))

        count = rows.shape[1]
        if count < self.columns:
            return pad(rows), lambda result: result[:, :count]
        # A long run has more coordinates than columns, but its few rows span only a few of them.
        coordinates, basis = row_basis(rows)
        return pad(coordinates), lambda result: dot(result[:, : len(basis)], basis)

    def _pack(self, state: PyTree) -> tuple[list[Array], list[Array]]:
        """The arrays of a state that become rows, and the others."""
        carried, others = [], []
        for leaf, axis in zip(jax.tree.leaves(state), self.layout.axes):
            if axis is None:
                others.append(leaf)
            else:
                rows = jnp.moveaxis(leaf, axis, -1).reshape(-1, leaf.shape[axis])
                carried.append(rows.astype(self.scale.dtype))
        return carried, others

    def _as_the_optimizer_sees(
        self, rows: Float[Array, "m+s d"], now: Iterate
    ) -> tuple[PyTree, PyTree]:
        """The parameters and the optimizer's state, from an iterate's embedded rows."""
        start = self.reader.width
        parameters = self.reader.join(rows[:start] / self.scale, now.head)
        shapes, structure = jax.tree.flatten(eqx.filter_eval_shape(self.stepper.init, parameters))
        leaves, others = [], iter(now.others)
        for like, axis in zip(shapes, self.layout.axes):
            if axis is None:
                leaves.append(next(others))
                continue
            stop = start + like.size // self.columns
            block = rows[start:stop].reshape(*like.shape[:axis], *like.shape[axis + 1 :], -1)
            leaves.append(jnp.moveaxis(block, -1, axis).astype(like.dtype))
            start = stop
        return parameters, jax.tree.unflatten(structure, leaves)


def no_closure(finding: str) -> ValueError:
    """The refusal of an optimizer."""
    return ValueError(
        f"This optimizer {finding}. The closures need one that commutes with rotations of the "
        "input, as SGD, Muon, momentum, weight decay and clipping by a norm do. Use hf.Limit, "
        "which takes any other."
    )
