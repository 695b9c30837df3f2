"""The gate tangent on the host, built row by row: the cheap way when there are many gates."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._core.checks import leading_size
from ..gates.controller import Controller
from .chart import Chart, observe

# Each row in a batch holds its own backward pass, so this trades memory for fewer calls.
_ROWS_AT_ONCE = 32


def tangent_rows(
    model: PyTree,
    chart: Chart,
    gates: Controller,
    wanted: Bool[np.ndarray, " entries"],
    progress: Callable[[int, int], object],
) -> tuple[Float[np.ndarray, "rows gates"], Int[np.ndarray, " rows"]]:
    """The rows of the tangent at zero, and their places in the flat observable.

    A row costs one VJP through its own chunk of the batch. Padding is left out: the entries that
    are not `wanted`, and that stay zero when the gates move.
    """
    chunks = [chart]
    if (size := chart.chunk_size) is not None:
        starts = range(0, leading_size("calibration", chart.batch), size)
        batches = [jax.tree.map(lambda x, i=i: x[i : i + size], chart.batch) for i in starts]
        chunks = [dataclasses.replace(chart, batch=batch) for batch in batches]
    chunks = [dataclasses.replace(chunk, chunk_size=None, mesh=None) for chunk in chunks]
    moved = np.random.default_rng(0).uniform(-0.1, 0.1, gates.size).astype(gates.values.dtype)
    seen = [np.ravel(observe(model, chunk, gates.with_values(moved))) != 0 for chunk in chunks]
    starts_of_chunks = np.cumsum([0, *map(len, seen)])
    kept = np.flatnonzero(wanted | np.concatenate(seen))

    matrix, done = np.empty((len(kept), gates.size), gates.values.dtype), 0
    for chunk, start, stop in zip(chunks, starts_of_chunks, starts_of_chunks[1:]):
        own = kept[(start <= kept) & (kept < stop)] - start
        for first in range(0, len(own), _ROWS_AT_ONCE):
            progress(done, len(kept))
            places = own[first : first + _ROWS_AT_ONCE]
            rows = _rows(model, chunk, gates, np.resize(places, _ROWS_AT_ONCE))
            matrix[done : done + len(places)] = np.asarray(rows)[: len(places)]
            done += len(places)
    progress(done, len(kept))
    return matrix, kept


@eqx.filter_jit
def _rows(model: PyTree, chart: Chart, gates: Controller, places: np.ndarray) -> Array:
    value, pull = jax.vjp(chart.of_values(model, gates), gates.values)
    return jax.vmap(pull)(jax.nn.one_hot(places, value.size, dtype=value.dtype))[0]
