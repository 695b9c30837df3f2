"""Three routes to the error by Hermite order.

Each splits a quantity into six parts: orders zero to four, and everything above.
"""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.linalg import dot
from .._core.matrices import row_basis
from ..models import Teacher, ThreeLayer
from . import quadrature
from .closed_form import coefficients_within, inner_products
from .ensemble_kernel import coefficient_risk
from .expansion import expand
from .indexing import basis, sector_products
from .targets import Expansion

Weights = Float[Array, " 5"] | None


def total(parts: Float[Array, " 6"], weights: Weights) -> Float[Array, ""]:
    """The weighted sum of the parts. What lies above order four always has weight one."""
    return parts.sum() if weights is None else (weights * parts[:-1]).sum() + parts[-1]


class AbstractRoute(eqx.Module):
    @abc.abstractmethod
    def errors(self, model: ThreeLayer) -> Float[Array, " 6"]:
        """`E[(f - f*)^2] / 2`, in parts."""

    @abc.abstractmethod
    def products(self, left: ThreeLayer, right: ThreeLayer) -> Float[Array, " 6"]:
        """`E[f f']`, in parts."""

    def risk(self, model: ThreeLayer, weights: Weights) -> Float[Array, ""]:
        """The weighted total of `errors`. A route may know a cheaper means."""
        return total(self.errors(model), weights)


class CoefficientRoute(AbstractRoute):
    """Subtracts coefficients before squaring, so small errors keep their relative accuracy."""

    target: Expansion

    def errors(self, model: ThreeLayer) -> Float[Array, " 6"]:
        gap = expand(model) - self.target.coefficients
        return jnp.append(sector_products(gap, gap, model.dimension) / 2, self.target.floor)

    def products(self, left: ThreeLayer, right: ThreeLayer) -> Float[Array, " 6"]:
        return jnp.pad(sector_products(expand(left), expand(right), left.dimension), (0, 1))

    def risk(self, model: ThreeLayer, weights: Weights) -> Float[Array, ""]:
        terms = basis(model.dimension)
        scale = jnp.asarray(terms.factorials / 2, model.V.dtype)
        scale = scale if weights is None else scale * weights[terms.orders]
        return coefficient_risk((model, self.target.coefficients, scale)) + self.target.floor


class ClosedFormRoute(AbstractRoute):
    """Expands the square, so the absolute error is rounding times the teacher's energy."""

    teacher: Teacher
    target: Expansion | ThreeLayer

    def errors(self, model: ThreeLayer) -> Float[Array, " 6"]:
        own = inner_products(model, model)
        if isinstance(self.target, ThreeLayer):
            theirs = inner_products(self.target, self.target)
            cross, floor = inner_products(model, self.target), jnp.zeros_like(model.a0)
        else:
            (target, floor), k = self.target, self.teacher.k
            within = coefficients_within(model, self.teacher.coordinates(model.W))
            theirs, cross = sector_products(target, target, k), sector_products(within, target, k)
        errors = (own + theirs) / 2 - cross
        # Rounding can leave a negative error. Lift the value, but keep its derivatives.
        return jnp.append(errors - jax.lax.stop_gradient(jnp.minimum(errors, 0)), floor)

    def products(self, left: ThreeLayer, right: ThreeLayer) -> Float[Array, " 6"]:
        return jnp.pad(inner_products(left, right), (0, 1))


class QuadratureRoute(AbstractRoute):
    """Integrates over the span of the student's and the teacher's rows."""

    teacher: Teacher
    rule: quadrature.Rule

    def errors(self, model: ThreeLayer) -> Float[Array, " 6"]:
        residual = self._residual(model)
        return self._split(residual, residual) / 2

    def products(self, left: ThreeLayer, right: ThreeLayer) -> Float[Array, " 6"]:
        return self._split(self._values(left.head, left.W), self._values(right.head, right.W))

    def risk(self, model: ThreeLayer, weights: Weights) -> Float[Array, ""]:
        if weights is None:
            return quadrature.mean(self._residual(model) ** 2, self.rule) / 2
        return super().risk(model, weights)

    def _values(self, function: Callable[[Array], Array], rows: Array) -> Float[Array, "sets n"]:
        inputs = dot(quadrature.points_of(self.rule, rows.dtype), rows.T)
        return jax.vmap(jax.vmap(function))(inputs).astype(rows.dtype)

    def _residual(self, model: ThreeLayer) -> Float[Array, "sets n"]:
        frame = self.teacher.frame(model.dimension).astype(model.V.dtype)
        if self.rule.points.shape[-1] < model.dimension:
            rows = _in_own_span(jnp.concatenate([frame, model.W]))
            frame, W = jnp.eye(len(frame), len(rows), dtype=rows.dtype), rows[len(frame) :]
        else:
            W = model.W
        return self._values(model.head, W) - self._values(self.teacher.target, frame)

    def _split(self, left: Array, right: Array) -> Float[Array, " 6"]:
        a, b = quadrature.project(left, self.rule), quadrature.project(right, self.rule)
        k = self.rule.points.shape[-1]
        low = (sector_products(a[0], b[-1], k) + sector_products(a[-1], b[0], k)) / 2
        return jnp.append(low, quadrature.mean(left * right, self.rule) - low.sum())


@jax.custom_jvp
def _span(rows: Array) -> Array:
    return row_basis(rows)[1].T


@_span.defjvp
def _refuse_second_derivative(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    raise NotImplementedError(
        "With links other than he2 and more input dimensions than rows of the student and teacher, "
        "the risk has a gradient but no second derivative. Use hf.spectra on sampled data instead."
    )


@jax.custom_jvp
def _in_own_span(rows: Array) -> Array:
    """The rows in an orthonormal basis of their span, which keeps their inner products."""
    return dot(rows, _span(rows))


@_in_own_span.defjvp
def _hold_span_fixed(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    # A step out of the span of the rows changes their inner products only at second order, so
    # the first derivative may treat that span as fixed.
    (rows,), (change,) = primals, tangents
    span = _span(rows)
    return dot(rows, span), dot(change, span)
