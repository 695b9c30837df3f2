"""The block-Wishart equation and Newton's method on it, in the unknown `P = S^(-1)`.

With `X = (P + T)^(-1) T`, the equation `K(S) = z I` reads

    R(P) = ratio E[P X] - P - ratio z I = 0,    dR = ratio E[X^T dP X] - dP.

`P` is linear in `z` far from the bulk and passes smoothly through an atom, where `S` has a pole.
No block is inverted, so singular blocks need no care. Everything here is in units of `Law.scale`.

Inputs of unequal variances `v` replace `D - z`, where `D = E[P X]`, by the harmonic mean over the
coordinates `E[(D - z / v)^(-1)]^(-1)`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Inexact, Int, PyTree

from ..._core.checks import HIGHEST, numpy_for
from ..._core.chunks import chunked_sum
from ..._core.linalg import dot, inner, symmetric

_TILE = 1024
"""Nodes per tile: few enough for the elimination to stay in a CPU's cache."""
_MOST_CORRECTIONS = 8
"""Newton's method converges in fewer from a good guess, so after these the guess was too far."""


class Variances(NamedTuple):
    """A discrete law of the inputs' variances, with mean one."""

    values: Float[Array, " levels"]
    shares: Float[Array, " levels"]


class Law(eqx.Module):
    """A discrete law of blocks divided by `scale`, in tiles whose last axis runs over nodes."""

    blocks: Float[Array, "tiles m m nodes"]
    weights: Float[Array, "tiles nodes"]
    ratio: Float[Array, ""]
    scale: Float[Array, ""]
    largest: Float[Array, ""]
    """The largest Frobenius norm of a block."""
    variances: Variances | None = None

    @property
    def width(self) -> int:
        return self.blocks.shape[1]

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.blocks.dtype).eps)

    @property
    def resolution(self) -> float:
        """The least distance to an edge or an atom at which a solution still has good digits."""
        return self.eps**0.6

    @property
    def bound(self) -> Float[Array, ""]:
        """A radius that holds the whole spectrum, with room to spare."""
        stretch = 1 if self.variances is None else self.variances.values.max()
        return 1.5 * stretch * jnp.maximum(self.largest * (1 + self.ratio**-0.5) ** 2, 1)

    @property
    def floor(self) -> Float[Array, ""]:
        """The distance from zero within which rounding of singular blocks blurs the spectrum."""
        return jnp.maximum(self.resolution, 8 * self.eps * self.largest / self.ratio)

    def tolerance(self, z: ArrayLike) -> Float[Array, ""]:
        """The backward error in `z` at which a Newton iteration has converged."""
        return self.eps**0.8 * (1 + jnp.abs(z))

    def far_solution(self, z: ArrayLike) -> Inexact[Array, "m m"]:
        """`P` to leading order for large `|z|`."""
        mean = jnp.sum(self.blocks * self.weights[:, None, None], axis=(0, 3))
        if self.variances is not None:
            mean *= jnp.sum(self.variances.shares * self.variances.values**2)
        return self.ratio * (mean - z * jnp.eye(self.width, dtype=mean.dtype))


@jax.jit
def make_law(
    blocks: Array,
    weights: Array,
    ratio: Array,
    variances: Variances | None = None,
    scale: Array | None = None,
) -> Law:
    """Tile `(N, m, m)` blocks. Nodes of weight zero become zero blocks, which move no edge.

    The unit `scale` is by default the mean norm of a block over `min(ratio, 1)`.
    """
    blocks = jnp.where(weights[:, None, None] > 0, symmetric(blocks), 0)
    entry = jnp.max(jnp.abs(blocks))
    entry = jnp.where(entry > 0, entry, 1)
    norms = entry * jnp.linalg.norm(blocks / entry, axis=(1, 2))
    scale = jnp.sum(weights * norms) / jnp.minimum(ratio, 1) if scale is None else scale
    scale = jax.lax.stop_gradient(jnp.where(scale > 0, scale, 1))
    largest = jax.lax.stop_gradient(norms.max() / scale)
    return Law(tile(blocks / scale), tile(weights), ratio, scale, largest, variances)


def tile(rows: Any) -> Any:
    """`(N, ...)` as `(tiles, ..., nodes)`, zero-padded so that close sizes share one program."""
    xp, count = numpy_for(rows), len(rows)
    nodes = _TILE // 4 if count <= _TILE // 4 else _TILE
    padded = xp.pad(rows, [(0, -count % nodes)] + [(0, 0)] * (rows.ndim - 1))
    return xp.moveaxis(padded.reshape(len(padded) // nodes, nodes, *rows.shape[1:]), 1, -1)


def sum_tiles(function: Callable[..., PyTree], *tiled: PyTree) -> PyTree:
    """The sum of `function` over the tiles of its arguments."""
    return chunked_sum(lambda one: function(*jax.tree.map(lambda x: x[0], one)), tiled, 1)


def eliminate(
    matrices: Inexact[Array, "m m nodes"], right: Inexact[Array, "m columns nodes"]
) -> tuple[Inexact[Array, "m columns nodes"], Inexact[Array, "m nodes"]]:
    """Solve many small systems by Gauss-Jordan elimination, and return the pivots too.

    Rows are never exchanged, so the pivots give the inertia and a continuous `log det`. That is
    safe: `P + T` is definite outside the bulk, and its imaginary part is definite off the axis.
    """
    width = matrices.shape[0]

    def clear_column(work: Array, index: Array) -> tuple[Array, Array]:
        pivot = work[index, index]
        row = work[index] * (1 / pivot)
        is_pivot_row = (jnp.arange(width) == index)[:, None, None]
        return jnp.where(is_pivot_row, row, work - work[:, index][:, None] * row), pivot

    work = jnp.concatenate([matrices, right.astype(matrices.dtype)], axis=1)
    work, pivots = jax.lax.scan(clear_column, work, jnp.arange(width))
    return work[:, width:], pivots


class Point(NamedTuple):
    """`P = S^(-1)` at `z`, which is real in a gap and otherwise lies above the axis.

    Attributes:
        slope: `dP/dz`.
        inertia: The negative eigenvalues of `P`, of all `P + T`, and with unequal variances of all
            `v D - z`. They are constant in a gap, so they name it.
    """

    z: Inexact[Array, ""]
    inverse: Inexact[Array, "m m"]
    slope: Inexact[Array, "m m"]
    inertia: Int[Array, " 3"]
    ok: Bool[Array, ""]

    @classmethod
    def unsolved(cls, z: Any, guess: Any) -> "Point":
        return cls._make([z, guess, guess, np.zeros(3, np.int32), np.False_])

    @property
    def x(self) -> Float[Array, ""]:
        return self.z.real

    def at(self, z: Array) -> Inexact[Array, "m m"]:
        """`P` at a nearby point to first order, which also cancels the skirt of an atom."""
        return self.inverse + (z - self.z) * self.slope

    def in_gap(self) -> Bool[Array, ""]:
        """Whether `Im P` is only the effect of `Im z`, so that the density below is zero."""
        # Going down to the axis leaves a band's negative `Im P` as it is, and cancels a gap's.
        return self.at(self.x).imag.trace() > 0.3 * self.inverse.imag.trace()


class Step(NamedTuple):
    """One pass over the nodes, which corrects a `trial` of `P` to `point`.

    Attributes:
        error: `|R| / ratio`: the trial solves the equation for a matrix `z` this close to `z I`.
    """

    trial: Inexact[Array, "m m"]
    error: Float[Array, ""]
    point: Point


def mean_block(law: Law, inverse: Inexact[Array, "m m"]) -> Inexact[Array, "m m"]:
    """`D = E[T (I + S T)^(-1)]` at `P = inverse`."""

    def total(blocks: Array, weights: Array) -> Array:
        return (eliminate(inverse[:, :, None] + blocks, blocks)[0] * weights).sum(-1)

    return symmetric(dot(inverse, sum_tiles(total, law.blocks, law.weights)))


def coordinate_resolvents(
    variances: Variances, mean: Inexact[Array, "m m"], z: Array
) -> tuple[Inexact[Array, "m m levels"], Inexact[Array, "m levels"]]:
    """`(v D - z)^(-1)`, the resolvent's block on a coordinate of variance `v`, and the pivots."""
    identity = jnp.eye(len(mean), dtype=mean.dtype)[:, :, None]
    shifted = _shifted(variances, mean, z)
    return eliminate(shifted, jnp.broadcast_to(identity, shifted.shape))


def _shifted(variances: Variances, mean: Array, z: Array) -> Inexact[Array, "m m levels"]:
    return mean[:, :, None] * variances.values - z * jnp.eye(len(mean), dtype=mean.dtype)[..., None]


def mean_resolvent(law: Law, inverse: Inexact[Array, "m m"], z: Array) -> Inexact[Array, ""]:
    """The Stieltjes transform of the eigenvalues, `tr (H - z)^(-1) / (m d)`."""
    if law.variances is None:
        return law.ratio * jnp.trace(jnp.linalg.inv(inverse)) / law.width
    resolvents = coordinate_resolvents(law.variances, mean_block(law, inverse), z)[0]
    return jnp.sum(jnp.trace(resolvents) * law.variances.shares) / law.width


def einsum(*arguments: str | Array) -> Array:
    """`jnp.einsum` at the highest precision."""
    return jnp.einsum(*arguments, precision=HIGHEST)  # type: ignore[call-overload]


def _harmonic_mean(variances: Variances, mean: Array, z: Array) -> tuple[Array, ...]:
    """`E[(D - z/v)^(-1)]^(-1)`, its derivatives in `D` and in `-z`, and the negative pivots."""
    resolvents, pivots = coordinate_resolvents(variances, mean, z)
    weights = variances.shares * variances.values
    # Near an atom the resolvents are huge along the blocks' null space, as with a softmax. Their
    # mean cannot be inverted in float32. Times one of the `v D - z` it is of order one.
    shifted = _shifted(variances, mean, z)
    tamed = eliminate(shifted, jnp.broadcast_to(shifted[..., -1:], shifted.shape))[0]
    value = dot(shifted[..., -1], jnp.linalg.inv((tamed * weights).sum(-1)))
    factors = einsum("abn,bc->acn", resolvents, value)
    in_mean = einsum("acn,bdn->cdab", factors * (weights * variances.values), factors)
    in_z = einsum("acn,adn->cd", factors * weights, factors)
    return symmetric(value), in_mean.reshape(mean.size, mean.size), in_z, _negatives(pivots)


def _negatives(values: Array) -> Int[Array, ""]:
    return jnp.sum(values.real < 0, dtype=jnp.int32)


def linearise(law: Law, inverse: Inexact[Array, "m m"], z: Array) -> Step:
    """Newton's step from `P = inverse`, in `O(N m^4 + m^6)`."""
    width, dtype = law.width, inverse.dtype

    def moments(blocks: Array, weights: Array) -> tuple[Array, Array, Array]:
        solved, pivots = eliminate(inverse[:, :, None] + blocks, blocks)
        flat, weights = solved.reshape(width**2, -1), weights.astype(dtype)
        return dot(flat, weights), inner(flat * weights, flat), _negatives(pivots)

    mean, square, negatives = sum_tiles(moments, law.blocks, law.weights)
    identity = jnp.eye(width, dtype=dtype)
    mean = symmetric(dot(inverse, mean.reshape(width, width)))
    # The linearised equation is `(I / ratio - feedback) dP = R / ratio - in_z dz`, on the entries
    # of `P`, where `feedback` is the map `dP -> E[X^T dP X]`.
    feedback = square.reshape((width,) * 4).transpose(1, 3, 0, 2).reshape(width**2, width**2)
    if law.variances is None:
        residual, in_z = mean - inverse / law.ratio - z * identity, identity
        in_variances = jnp.zeros_like(negatives)
    else:
        value, in_mean, in_z, in_variances = _harmonic_mean(law.variances, mean, z)
        residual, feedback = value - inverse / law.ratio, dot(in_mean, feedback)
    jacobian = jnp.eye(width**2, dtype=dtype) / law.ratio - feedback
    sides = jnp.stack([residual.ravel(), -in_z.ravel()], axis=1)
    correction, slope = symmetric(jnp.linalg.solve(jacobian, sides).T.reshape(2, width, width))
    inertia = jnp.stack([_negatives(jnp.linalg.eigvalsh(inverse.real)), negatives, in_variances])
    # Between two bands of unequal variances `P` has a pole, where `R` changes fast with `z`.
    error = jnp.linalg.norm(residual) / jnp.maximum(jnp.abs(in_z).max(), 1)
    return Step(inverse, error, Point(z, inverse + correction, slope, inertia, jnp.bool_(True)))


def newton(
    law: Law, z: Array, guess: Array, is_settled: Callable[[Step], Array], growth: float
) -> tuple[Step, Int[Array, ""]]:
    """The first step that `is_settled` or multiplies the error by `growth`, and the steps taken."""

    def one_pass(state: tuple) -> tuple:
        last, passes, _ = state
        step = linearise(law, last.point.inverse, z)
        stalled = ~(step.error < growth * last.error) | (passes >= _MOST_CORRECTIONS)
        return step, passes + 1, is_settled(step) | stalled

    before = Step(guess, jnp.full_like(z.real, jnp.inf), Point.unsolved(z, guess))
    return jax.lax.while_loop(lambda state: ~state[2], one_pass, (before, jnp.int32(0), False))[:2]


def change_of(point: Point, law: Law, tangents: tuple[Law, Array]) -> Inexact[Array, "m m"]:
    """How a solution changes with the law and `z`: just as Newton's step from it does."""

    def corrected(law: Law, z: Array) -> Array:
        return linearise(law, point.inverse, z).point.inverse

    return jax.jvp(corrected, (law, point.z), tangents)[1]


def is_negative_definite(matrix: Float[Array, "m m"]) -> Bool[Array, ""]:
    return jnp.isfinite(jnp.linalg.cholesky(-matrix)).all()
