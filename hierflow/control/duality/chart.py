"""The observable as a function of gate updates, and the activation energies that measure them."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._core.checks import leading_size
from ..._core.chunks import chunked_map, chunked_sum
from ..._core.sharding import device_count
from ..gates.batches import widen
from ..gates.controller import Controller, spread
from ..gates.taps import GatedFunction, Place, Tap, Tapped


class Chart(eqx.Module):
    """An observable on the calibration batch, with a controller attached at a fixed state.

    `chart(model, step)` applies the gates of the controller `step` on top of that state.
    """

    observable: GatedFunction
    batch: PyTree
    state: Controller
    chunk_size: int | None = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)
    has_identity_metric: ArrayLike = False
    """As an array, it lets both metrics share one compiled program."""
    version: Hashable = eqx.field(static=True, default=None)

    def __call__(self, model: PyTree, step: Controller | None = None) -> Array:
        on_rows = functools.partial(self._observe, model, step)
        if not self._is_split:
            return on_rows(self.batch)
        # Without rematerialising, a transpose product would keep the activations of every chunk.
        on_chunk = on_rows if self.chunk_size is None else jax.checkpoint(on_rows)
        return chunked_map(on_chunk, self.batch, self.chunk_size, self.mesh)

    def of_values(self, model: PyTree, gates: Controller) -> Callable[[Array], Array]:
        """The flat observable as a function of the values of a step of these gates."""
        return lambda values: self(model, gates.with_values(values)).ravel()

    def metric(self, model: PyTree, gates: Controller) -> Float[Array, " gates"]:
        """The diagonal of the activation or the identity metric; zero for a silent gate in both.

        The first is the mean square of each gated channel of `gates`, over its unmasked positions.
        The sums leave the model as a cotangent, which is the one way out that passes through
        `vmap`, `scan`, `remat` and `jit` alike. The compiler drops the rest of the backward pass.
        """

        def record(sinks: Array, site: Tapped, hidden: Array, **where: Any) -> Array:
            place = Place(site, hidden, **where)
            if (sink := spread(gates, sinks, place)) is None:
                return hidden
            kept = place.positions().astype(sink.dtype)
            last = [jnp.moveaxis(array, place.axis, -1) for array in (hidden, kept)]
            return jnp.moveaxis(_record(*last, sink), -1, place.axis)

        def on_rows(batch: PyTree) -> Array:
            def total(sinks: Array) -> Array:
                return self._observe(model, functools.partial(record, sinks), batch).sum()

            return jax.grad(total)(jnp.zeros((gates.size, 2), gates.values.dtype))

        if self._is_split:
            squares, counts = chunked_sum(on_rows, self.batch, self.chunk_size, self.mesh).T
        else:
            squares, counts = on_rows(self.batch).T
        energies = squares / jnp.where(counts > 0, counts, 1)
        return jnp.where(self.has_identity_metric, jnp.sign(energies), energies)

    @property
    def _is_split(self) -> bool:
        return self.chunk_size is not None or device_count(self.mesh) > 1

    def _observe(self, model: PyTree, second: Tap | None, batch: PyTree) -> Array:
        def function(model: PyTree, batch: PyTree, first: Tap) -> PyTree:
            def both(site: Tapped, hidden: Array, **where: ArrayLike | None) -> Array:
                return second(site, first(site, hidden, **where), **where)  # type: ignore[misc]

            return self.observable(model, batch, first if second is None else both)

        with jax.default_matmul_precision("highest"):
            value = self.state.apply(function, widen(model), widen(batch))
        if not eqx.is_array(value) or value.dtype not in (jnp.float32, jnp.float64):
            raise TypeError(
                "The observable must return one float32 or float64 array, but it returns "
                f"{eqx.tree_pformat(value)}. Pass observable= to choose what is observed."
            )
        if self._is_split and value.shape[:1] != (leading_size("calibration", batch),):
            raise ValueError(
                "With chunk_size or mesh, the observable must return one row for each example, "
                f"but it has shape {value.shape}."
            )
        return value


@eqx.filter_jit
def observe(model: PyTree, chart: Chart, step: Controller | None = None) -> Array:
    """`chart(model, step)`, compiled."""
    return chart(model, step)


@jax.custom_vjp
def _record(hidden: Array, kept: Array, sink: Array) -> Array:
    return hidden


def _record_forward(hidden: Array, kept: Array, sink: Array) -> tuple[Array, Array]:
    kept = jnp.broadcast_to(kept, hidden.shape)
    squares = jnp.where(kept != 0, kept * jnp.square(abs(hidden).astype(sink.dtype)), 0)
    axes = tuple(range(hidden.ndim - 1))
    return hidden, jnp.stack([squares.sum(axes), kept.sum(axes)], axis=-1)


_record.defvjp(_record_forward, lambda sums, cotangent: (cotangent, None, sums))
