"""Calling an Optax optimizer on weights that are held in orthonormal coordinates.

A closure never forms the `d` columns of `W`. It holds their coordinates in a basis of the few
directions that training has visited. An optimizer that commutes with rotations of the input cannot
tell the two apart, once the coordinates are padded with zeros to `d` columns.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from .._core.linalg import dot, factorising_in_turn
from .._core.matrices import row_basis
from .._core.stepping import as_carry
from .._core.trees import path_name
from .._core.updates import optimizer_update
from ..task.reader import Reader

_COUNTERS = ("count", "step")
"""The names under which optimizers keep the step that their schedules read."""


class Iterate(NamedTuple):
    """The parameters and the optimizer's state.

    Attributes:
        rows: `W` in white coordinates, and below it the `s` rows of the optimizer's state that
            have one entry per column of `W`, such as a momentum.
        rest: The other arrays of that state.
    """

    rows: Float[Array, "m+s coordinates"]
    head: PyTree
    rest: list[Array]


class Slope(NamedTuple):
    """A step's loss and its gradients. `loss_at(head)` serves a line search on the head."""

    loss: Float[Array, ""]
    of_weights: Float[Array, "m coordinates"]
    of_head: PyTree
    loss_at: Callable[[PyTree], Array] | None = None


class Stepper(eqx.Module):
    """An optimizer, with the layout of its state.

    Attributes:
        scale: The standard deviation of every input. The optimizer sees `W`, not `scale W`.
        columns: The user's `d`.
        axes: For each array of the state, the axis that runs over the columns, if it has one.
        counters: The positions in `Iterate.rest` of the step counts.
        height: `m + s`.
    """

    optimizer: optax.GradientTransformation
    reader: Reader
    scale: Float[Array, ""]
    columns: int = eqx.field(static=True)
    axes: tuple[int | None, ...] = eqx.field(static=True)
    counters: tuple[int, ...] = eqx.field(static=True)
    height: int = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        optimizer: optax.GradientTransformation,
        reader: Reader,
        head: PyTree,
        scale: Float[Array, ""],
        columns: int,
    ) -> "Stepper":
        """Find the layout by comparing the state's shapes at two counts of columns."""

        def shapes(count: int) -> list[tuple[tuple, jax.ShapeDtypeStruct]]:
            start = lambda: reader.join(jnp.zeros((reader.width, count), scale.dtype), head)
            state = lambda: eqx.filter(initial_state(optimizer, start()), eqx.is_array)
            return jax.tree.leaves_with_path(jax.eval_shape(state))

        count = columns
        axes: list[int | None] = []
        counters, height = [], reader.width
        for (path, leaf), (_, wider) in zip(shapes(count), shapes(count + 1)):
            grown = [axis for axis, (a, b) in enumerate(zip(leaf.shape, wider.shape)) if a != b]
            if [leaf.shape[axis] for axis in grown] not in ([], [count]):
                raise no_closure(f"keeps an array of shape {leaf.shape} that mixes the columns")
            is_count = not leaf.shape and jnp.issubdtype(leaf.dtype, jnp.integer)
            if is_count and path_name(path[-1:]) in _COUNTERS:
                counters.append(axes.count(None))
            axes.append(grown[0] if grown else None)
            height += leaf.size // count if grown else 0
        return cls(optimizer, reader, scale, columns, tuple(axes), tuple(counters), height)

    def begin(self, weights: Float[Array, "m coordinates"], head: PyTree) -> Iterate:
        """The optimizer's first state."""
        padded, back = self._embed(weights)
        state = initial_state(self.optimizer, self.reader.join(padded / self.scale, head))
        carried, rest = self._pack(state)
        return Iterate(jnp.vstack([weights, *map(back, carried)]), head, rest)

    def change(self, now: Iterate, slope: Slope) -> Iterate:
        """The updates of `W` and of the head, with the optimizer's next state."""
        padded, back = self._embed(jnp.vstack([now.rows, slope.of_weights]))
        change = factorising_in_turn(lambda rows: self.on_columns(rows, now, slope))(padded)
        return change._replace(rows=back(change.rows))

    def step(self, now: Iterate, slope: Slope) -> Iterate:
        """The next iterate."""
        return self._apply(now, self.change(now, slope))

    def step_with_gain(self, now: Iterate, slope: Slope) -> tuple[Iterate, Array]:
        """Also the matrix that maps one column of the rows and the gradient to the next rows.

        One column among many changes no inner product of rows, so its next value is linear in it.
        The matrix is the derivative in a column that holds zeros.
        """
        padded, back = self._embed(jnp.vstack([now.rows, slope.of_weights]))

        def last_column(column: Array) -> tuple[Array, Iterate]:
            change = self.on_columns(padded.at[:, -1].set(column), now, slope)
            return change.rows[:, -1], change

        gain, change = factorising_in_turn(jax.jacfwd(last_column, has_aux=True))(padded[:, -1])
        m = self.reader.width
        gain = gain.at[:m, :m].add(jnp.eye(m, dtype=gain.dtype))
        return self._apply(now, change._replace(rows=back(change.rows))), gain

    def at_time(self, now: Iterate, time: Array) -> Iterate:
        """The iterate with `time`, which need not be whole, in place of each step count."""
        is_whole = jnp.issubdtype(time.dtype, jnp.integer)
        put = lambda count: time.astype(count.dtype) if is_whole else time
        rest = [put(x) if i in self.counters else x for i, x in enumerate(now.rest)]
        return now._replace(rest=rest)

    def state_of(self, now: Iterate) -> PyTree:
        """The optimizer's own state, in coordinates."""
        m, rows = self.reader.width, self._embed(now.rows)[0]
        like = initial_state(self.optimizer, self.reader.join(rows[:m], now.head))
        return self._unpack(rows[m:], now.rest, like)

    def on_columns(self, rows: Float[Array, "m+s+m d"], now: Iterate, slope: Slope) -> Iterate:
        """`change`, from the rows and the gradient as the optimizer sees them."""
        reader, m, loss_at = self.reader, self.reader.width, slope.loss_at
        parameters = reader.join(rows[:m] / self.scale, now.head)
        update, state = optimizer_update(
            self.optimizer,
            reader.join(rows[-m:] * self.scale, slope.of_head),
            self._unpack(rows[m:-m], now.rest, initial_state(self.optimizer, parameters)),
            parameters,
            slope.loss,
            None if loss_at is None else lambda tried: loss_at(reader.split(tried)[1]),
        )
        (change, of_head), (carried, rest) = reader.split(update), self._pack(state)
        rest = [jnp.asarray(new, old.dtype) for new, old in zip(rest, now.rest)]
        return Iterate(jnp.vstack([change * self.scale, *carried], rows.dtype), of_head, rest)

    def _apply(self, now: Iterate, change: Iterate) -> Iterate:
        m = self.reader.width
        head = optax.apply_updates(now.head, change.head)
        return Iterate(change.rows.at[:m].add(now.rows[:m]), head, change.rest)

    def _embed(self, rows: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The rows on the user's columns, of which the last stays empty, and the way back."""
        count = rows.shape[1]
        columns = self.columns
        pad = lambda rows: jnp.pad(rows, ((0, 0), (0, columns - rows.shape[1])))
        if count < columns:
            return pad(rows), lambda result: result[:, :count]
        coordinates, basis = row_basis(rows)
        return pad(coordinates), lambda result: dot(result[:, : len(basis)], basis)

    def _pack(self, state: PyTree) -> tuple[list[Array], list[Array]]:
        pairs = list(zip(jax.tree.leaves(eqx.filter(state, eqx.is_array_like)), self.axes))
        as_rows = lambda x, axis: jnp.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])
        carried = [
            as_rows(x, axis).astype(self.scale.dtype) for x, axis in pairs if axis is not None
        ]
        return carried, [x for x, axis in pairs if axis is None]

    def _unpack(self, carried: Array, rest: list[Array], like: PyTree) -> PyTree:
        arrays, other = eqx.partition(like, eqx.is_array)
        leaves, structure = jax.tree.flatten(arrays)
        columns, others = carried.shape[1], iter(rest)
        heights = [0 if axis is None else x.size // columns for x, axis in zip(leaves, self.axes)]

        def restore(leaf: Array, axis: int | None, block: Array) -> Array:
            if axis is None:
                return next(others)
            block = block.reshape(jnp.moveaxis(leaf, axis, -1).shape)
            return jnp.moveaxis(block, -1, axis).astype(leaf.dtype)

        blocks = jnp.split(carried, list(itertools.accumulate(heights)))
        return eqx.combine(
            jax.tree.unflatten(structure, map(restore, leaves, self.axes, blocks)), other
        )


def no_closure(finding: str) -> ValueError:
    """The refusal of an optimizer."""
    return ValueError(
        f"This optimizer {finding}. The closures need one that commutes with rotations of the "
        "input, as SGD, Muon, momentum, weight decay and clipping by a norm do. Use hf.Limit, "
        "which takes any other."
    )


def initial_state(optimizer: optax.GradientTransformation, parameters: PyTree) -> PyTree:
    """The optimizer's first state."""
    return as_carry(optimizer.init(parameters))
