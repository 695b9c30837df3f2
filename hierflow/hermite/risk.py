"""The population risk of a three-layer student under Gaussian inputs."""

import functools
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .._core.checks import (
    Numbers,
    as_float,
    check_choice,
    check_count,
    check_finite,
    check_positive,
)
from .._core.linalg import dot
from .._core.programs import is_being_traced
from .._core.results import Evidence, Status
from .._core.trees import all_finite, cast
from ..models import Teacher, ThreeLayer
from ..models.teachers import Target, as_teacher
from ..models.three_layer import check_single
from . import fingerprints, geometry, quadrature, targets
from .closed_form import inner_products
from .expansion import check_quartic
from .indexing import SECTORS, sector_products
from .results import Curvature, Overlaps, RiskReport
from .routes import AbstractRoute, ClosedFormRoute, CoefficientRoute, QuadratureRoute, total

_METHODS = ("auto", "coefficients", "closed_form", "quadrature")
_COEFFICIENT_DIMENSION = 6
_MAX_POINTS = 2**20
_MAX_PARAMETERS = 2048

Method = TypeVar("Method", bound=Callable[..., Any])


def _compiled(method: Method, differentiates: bool = False) -> Method:
    """`method` under `jit`, which compiles it again once a user's link or teacher has changed."""
    run = eqx.filter_jit(lambda _, risk, model, options: method(risk, model, **options))

    @functools.wraps(method)
    def call(self: "PopulationRisk", model: ThreeLayer, **options: Any) -> Any:
        check_single("The student", model)
        if self._dimension not in (None, model.dimension):
            raise ValueError(
                f"The student's input dimension is {model.dimension} but the teacher's is "
                f"{self._dimension}. To embed it in more dimensions, pass hf.Teacher(teacher)."
            )
        links = fingerprints.of_links(model, with_slopes=differentiates or is_being_traced())
        version = links + fingerprints.of_teacher(self.teacher)
        return run(object() if None in version else version, self, model, options)

    return typing.cast(Method, call)


class PopulationRisk(eqx.Module):
    """`R = E[(f - f*)^2] / 2` for standard Gaussian inputs, with no sampling.

    `R` is the sum of the sector errors `E_r = sum_{|g|=r} g! (c_g - c*_g)^2 / 2` for `r = 0..4`,
    plus a remainder above order four that is zero when student and teacher have `he2` links.
    It works under `jit`, `grad` and `vmap`, in the student's dtype.

    Args:
        teacher: A `Teacher`, which reads inputs of any dimension, or a `ThreeLayer` of the
            student's dimension, or a table of Hermite coefficients. A teacher that needs quadrature
            is expanded here. Once a global that it reads has changed, each call expands it again,
            so build a new risk then for speed.
        weights: Five non-negative factors on `E_0 .. E_4` in the risk and its curvature.
        method: "coefficients" keeps small errors accurate and costs `d^4`. "closed_form" costs `d`,
            with an absolute error of rounding times the teacher's energy. "auto" takes the first
            up to `d = 6`, the second beyond, and "quadrature" for links other than `he2`.
        points: About how many points a quadrature uses, at most `2^20`: a Gauss-Hermite grid up to
            four dimensions, Sobol points beyond. The default is 4,096 up to three dimensions,
            16,384 beyond, and 65,536 for a teacher's expansion. See `report` for the error.
    """

    teacher: Teacher
    weights: Float[Array, " 5"] | None
    method: str = eqx.field(static=True)
    points: int | None = eqx.field(static=True)
    _projection: targets.Expansion | None = eqx.field(repr=False)
    _dimension: int | None = eqx.field(static=True, repr=False)
    _projected: fingerprints.Fingerprint = eqx.field(static=True, repr=False, default=())
    """The teacher as it was for `_projection`."""

    def __init__(
        self,
        teacher: Target,
        *,
        weights: Numbers | None = None,
        method: Literal["auto", "coefficients", "closed_form", "quadrature"] = "auto",
        points: int | None = None,
    ) -> None:
        check_choice("method", method, _METHODS)
        if points is not None and check_count("points", points) > _MAX_POINTS:
            raise ValueError(f"points can be at most {_MAX_POINTS:,}, but it is {points:,}.")
        if weights is not None:
            weights = as_float("weights", weights)
            check_positive("weights", weights, allow_zero=True)
            if weights.shape != (SECTORS,):
                raise ValueError(f"weights needs one entry per order 0..4, not {weights.shape}.")
        self.teacher, self.weights = as_teacher(teacher), weights
        self.method, self.points = method, points
        self._dimension = teacher.dimension if isinstance(teacher, ThreeLayer) else None
        self._projection, self._projected = None, fingerprints.of_teacher(self.teacher)
        if not targets.is_algebraic(self.teacher):
            self._projection = targets.expansion_of(self.teacher, points)
            check_finite("The teacher's output", self._projection.coefficients)

    # `jax.jit(risk)` hashes its argument, and a module that holds arrays has no hash of its own.
    __hash__ = object.__hash__

    @_compiled
    def __call__(self, model: ThreeLayer, *, key: object = None) -> Float[Array, ""]:
        """The risk. `key` is ignored, so that any driver can pass one."""
        return self._route(model).risk(model, cast(self.weights, model.V.dtype))

    @_compiled
    def sector_errors(self, model: ThreeLayer) -> Float[Array, " 5"]:
        """`E_0 .. E_4`, unweighted. By quadrature they need `min(d, m + k) <= 20`."""
        return self._route(model).errors(model)[:SECTORS]

    @property
    def teacher_energy(self) -> Float[Array, " 5"]:
        """The sector errors of the zero function: `sum_{|g|=r} g! c*_g^2 / 2`."""
        return _energy(self.teacher, None if self._projection is None else self._expansion())

    @property
    def floor(self) -> Float[Array, ""]:
        """The teacher's energy above order four, which no student with `he2` links can remove."""
        if targets.is_quartic(self.teacher):
            return jnp.zeros_like(self.teacher.target.a0)
        return self._expansion().floor

    @_compiled
    def report(self, model: ThreeLayer) -> RiskReport:
        """The risk and its parts, with their evidence level and quadrature errors."""

        def parts(variant: int) -> Array:
            errors = self._route(model, variant).errors(model)
            return jnp.append(errors, total(errors, cast(self.weights, errors.dtype)))

        value, evidence = parts(0), self._evidence(model)
        error = jnp.zeros_like(value)
        if evidence is not Evidence.EXACT:
            dimension = self._span(model) if self._needs_quadrature(model) else self.teacher.k
            for variant in quadrature.variants(dimension):
                error = jnp.maximum(error, 2 * jnp.abs(parts(variant) - value))
        status = Status.of("non_finite", where=~all_finite((value, error)))
        return RiskReport(
            value[6], error[6], value[:5], error[:5], value[5], error[5], status, evidence
        )

    @functools.partial(_compiled, differentiates=True)
    def curvature(self, model: ThreeLayer) -> Curvature:
        """The Gauss-Newton and residual terms of the Hessian, for at most 2,048 parameters."""
        route, (flat, unravel) = self._route(model), ravel_pytree(model)
        if flat.size > _MAX_PARAMETERS:
            raise ValueError(
                f"Dense curvature is limited to {_MAX_PARAMETERS:,} parameters, but the model has "
                f"{flat.size:,}. hf.spectra gives Hessian products and eigenpairs without a matrix."
            )
        weights = cast(self.weights, flat.dtype)

        def risk(theta: Array) -> Array:
            return total(route.errors(unravel(theta)), weights)

        def product(left: Array, right: Array) -> Array:
            return total(route.products(unravel(left), unravel(right)), weights)

        def gradients(theta: Array) -> Array:
            # The Gauss-Newton term is the mixed second derivative of E[f f'].
            return jnp.stack([jax.grad(risk)(theta), jax.grad(product)(flat, theta)])

        columns = jax.lax.map(
            lambda direction: jax.jvp(gradients, (flat,), (direction,))[1],
            jnp.eye(flat.size, dtype=flat.dtype),
            batch_size=None if isinstance(route, QuadratureRoute) or flat.size > 256 else flat.size,
        )
        hessian, gauss_newton = (columns.transpose(1, 0, 2) + columns.transpose(1, 2, 0)) / 2
        status = Status.of("non_finite", where=~all_finite(columns))
        return Curvature(gauss_newton, hessian - gauss_newton, status, self._evidence(model))

    @_compiled
    def gram_blocks(self, model: ThreeLayer) -> dict[tuple[int, int], Array]:
        """`J_r J_s^T` by `(r, s)`, where `J_r = D_r^(1/2) dc_r/dtheta` and `D = diag(g!)`.

        Exact algebra, for `he2` links and `d <= 20`. Sector weights do not enter.
        """
        return geometry.gram_blocks(model)

    @_compiled
    def schur_complements(self, model: ThreeLayer) -> dict[int, Array]:
        """`S_r = J_r (I - Pi) J_r^T` for `r = 2, 3, 4`: what can move with lower orders held.

        `Pi` projects on the rows of `J_0 .. J_(r-1)`, whose rank an SVD decides at rounding level.
        Exact algebra, for `he2` links and `d <= 20`.
        """
        return geometry.schur_complements(model)

    @_compiled
    def overlaps(self, model: ThreeLayer) -> Overlaps:
        """The student's input weights against the teacher subspace."""
        return geometry.overlaps(model, self.teacher)

    def _needs_quadrature(self, model: ThreeLayer) -> bool:
        return self.method == "quadrature" or (self.method == "auto" and not model.is_quartic)

    def _evidence(self, model: ThreeLayer) -> Evidence:
        exact = self._projection is None and not self._needs_quadrature(model)
        return Evidence.EXACT if exact else Evidence.MEASUREMENT

    def _span(self, model: ThreeLayer) -> int:
        return min(model.dimension, len(model.W) + self.teacher.k)

    def _expansion(self, variant: int = 0) -> targets.Expansion:
        is_current = variant == 0 and self._projected == fingerprints.of_teacher(self.teacher)
        if self._projection is not None and is_current:
            return self._projection
        return targets.expansion_of(self.teacher, self.points, variant)

    def _route(self, model: ThreeLayer, variant: int = 0) -> AbstractRoute:
        d, dtype = model.dimension, model.V.dtype
        teacher = cast(self.teacher, dtype)
        frame = teacher.frame(d).astype(dtype)
        if self._needs_quadrature(model):
            span = self._span(model)
            points = self.points or (2**12 if span <= 3 else 2**14)
            parts = (teacher.target, teacher.k), (model.head, len(model.W))
            is_heavy = any(quadrature.has_heavy_tails(*part) for part in parts)
            # In a span of their own, the teacher's coordinates come first.
            stretched = (teacher.k if span < d else d) if is_heavy else 0
            return QuadratureRoute(teacher, quadrature.rule(span, points, variant, stretched))

        check_quartic(model)
        listed = self.method == "coefficients" or (
            self.method == "auto" and d <= _COEFFICIENT_DIMENSION
        )
        if targets.is_quartic(teacher):
            W = dot(teacher.target.W, frame)
            embedded = ThreeLayer.from_parts(W, teacher.target.head)
            if listed:
                return CoefficientRoute(targets.exact_expansion(embedded))
            return ClosedFormRoute(teacher, embedded)
        terms, floor = expansion = cast(self._expansion(variant), dtype)
        if listed and teacher.basis is None:
            return CoefficientRoute(targets.Expansion(targets.embed(terms, teacher.k, d), floor))
        if self.method == "coefficients":
            raise ValueError('A table or function with its own basis needs method="closed_form".')
        return ClosedFormRoute(teacher, expansion)


@eqx.filter_jit
def _energy(teacher: Teacher, projection: targets.Expansion | None) -> Float[Array, " 5"]:
    if targets.is_quartic(teacher) and teacher.k > _COEFFICIENT_DIMENSION:
        return inner_products(teacher.target, teacher.target) / 2
    terms = (projection or targets.exact_expansion(teacher.target)).coefficients
    return sector_products(terms, terms, teacher.k) / 2
