"""The checked options and inputs of a projection, and the choice of its route."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._core.checks import (
    as_float,
    check_choice,
    check_count,
    check_finite,
    check_positive,
    is_traced,
)
from .tangent import Tangent

MAX_BYTES = 2**30
# Past this many products, CG usually needs fewer, and the SVD stops being negligible.
_MAX_DIRECT_PRODUCTS = 2048
_DIRECT_COPIES = 4


class Settings(eqx.Module):
    """The options of one projection. Numbers are arrays, so a new value does not compile.

    Without `bias`, a matrix-free route skips the second solve that measures the ridge bias.
    """

    ridge: Array
    ridges: Array | None
    tolerance: Array | None
    probe_tolerance: Array
    method: str = eqx.field(static=True)
    max_steps: int | None = eqx.field(static=True)
    tangents: int = eqx.field(static=True)
    max_bytes: int = eqx.field(static=True)
    bias: bool = eqx.field(static=True)

    def __init__(
        self,
        ridge: ArrayLike = 1e-4,
        *,
        ridges: Any = None,
        method: str = "auto",
        tolerance: ArrayLike | None = None,
        probe_tolerance: ArrayLike = 1e-3,
        max_steps: int | None = None,
        tangents: int = 16,
        max_bytes: int = MAX_BYTES,
        bias: bool = True,
    ):
        check_choice("method", method, ("auto", "direct", "primal", "dual"))
        self.ridge = _setting("ridge", ridge, 0)
        self.ridges = None if ridges is None else _setting("ridges", ridges, 1)
        self.tolerance = None if tolerance is None else _setting("tolerance", tolerance, 0)
        self.probe_tolerance = _setting("probe_tolerance", probe_tolerance, 0)
        self.method = method
        self.max_steps = None if max_steps is None else check_count("max_steps", max_steps)
        self.tangents = check_count("tangents", tangents)
        self.max_bytes = check_count("max_bytes", max_bytes)
        self.bias = bias

    def route(self, tangent: Tangent) -> str:
        """The cheapest route that fits in `max_bytes`, unless one was named."""
        rows, columns = tangent.rows, tangent.columns
        needed = _DIRECT_COPIES * rows * columns * tangent.dtype.itemsize
        if self.method == "direct" and needed > self.max_bytes:
            raise ValueError(
                f"The direct route needs {needed:,} bytes for a {rows} x {columns} tangent, over "
                f'max_bytes={self.max_bytes:,}. Raise max_bytes or use method="primal".'
            )
        if self.method != "auto":
            return self.method
        if needed <= self.max_bytes and min(rows, columns) <= _MAX_DIRECT_PRODUCTS:
            return "direct"
        # The multiplier grows as 1 / ridge outside the range, which float32 cannot carry.
        return "dual" if rows < columns and tangent.dtype == np.float64 else "primal"


class Inputs(NamedTuple):
    """What is projected, in which metric, and inside which bounds."""

    field: Array
    metric: Array | None = None
    bounds: tuple[Array, Array] | None = None
    other_fields: Array | None = None

    @classmethod
    def checked(
        cls, field: Any, metric: Any, bounds: Any = None, other_fields: Any = None
    ) -> "Inputs":
        field = as_float("field", field)
        check_finite("field", field)
        if metric is not None:
            metric = as_float("metric", metric, ndim=1)
            check_positive("metric", metric, allow_zero=True)
        if bounds is not None:
            lower, upper = bounds = tuple(as_float("bounds", bound) for bound in bounds)
            ordered = jnp.all(lower <= upper)
            if not is_traced(ordered) and not ordered:
                raise ValueError("bounds must be (lower, upper) with lower <= upper and no NaN.")
        if other_fields is not None:
            other_fields = as_float("other_fields", other_fields, ndim=2)
            check_finite("other_fields", other_fields)
        return cls(field, metric, bounds, other_fields)

    def check_shapes(self, tangent: Tangent) -> None:
        """Refuse sizes that do not fit the tangent."""
        rows, columns = tangent.rows, tangent.columns
        if not rows or not columns:
            raise ValueError(
                f"There is nothing to project: {rows} observed numbers, {columns} gates."
            )
        if self.field.size != rows:
            raise ValueError(f"field has {self.field.size} entries, but the observable has {rows}.")
        if self.other_fields is not None and self.other_fields.shape[1] != rows:
            raise ValueError(
                f"other_fields needs {rows} columns, not {self.other_fields.shape[1]}."
            )
        if self.metric is not None and self.metric.size != columns:
            raise ValueError(
                f"metric has {self.metric.size} entries, but there are {columns} gates."
            )
        if any(bound.shape not in ((), (columns,)) for bound in self.bounds or ()):
            raise ValueError(
                f"Each of the bounds must be a number or have one for all {columns} gates."
            )


def _setting(name: str, value: Any, ndim: int) -> Array:
    check_positive(name, value, allow_zero=name.startswith("ridge"))
    return as_float(name, value, ndim=ndim)
