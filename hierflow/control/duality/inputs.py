"""The checked inputs of a projection."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from ..._core.checks import as_float, check_finite, check_positive, is_traced
from .tangent import Tangent

Numbers = ArrayLike | Sequence[float]


class Inputs(NamedTuple):
    """What is projected, in which metric, and inside which bounds."""

    field: Array
    metric: Array | None = None
    bounds: tuple[Array, Array] | None = None
    other_fields: Array | None = None

    @classmethod
    def checked(
        cls,
        field: Numbers,
        metric: Numbers | None,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
        other_fields: ArrayLike | None = None,
    ) -> "Inputs":
        field = as_float("field", field)
        check_finite("field", field)
        if metric is not None:
            metric = as_float("metric", metric, ndim=1)
            check_positive("metric", metric, allow_zero=True)
        if bounds is not None:
            lower, upper = (as_float("bounds", bound) for bound in bounds)
            bounds = lower, upper
            ordered = jnp.all(lower <= upper)
            if not is_traced(ordered) and not ordered:
                raise ValueError("bounds must be (lower, upper) with lower <= upper and no NaN.")
        if other_fields is not None:
            other_fields = as_float("other_fields", other_fields, ndim=2)
            check_finite("other_fields", other_fields)
        return cls(field, metric, bounds, other_fields)  # type: ignore[arg-type]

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
