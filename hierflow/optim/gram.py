"""The spectral map as `(G G^T)^((a - 1) / 2) G`, from one symmetric eigendecomposition.

Forming `G G^T` squares the condition number, so eigenvalues below `8 eps` of the largest are
rounding. They are raised to that floor, which leaves the map linear in the directions it cannot
resolve and keeps the null space of a low-rank matrix empty.
"""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, Float

from .._core.jaxlib import in_turn
from .._core.linalg import dot
from .._core.matrices import divided_differences
from .batching import product, symmetric_product
from .exact import Scalar
from .factorise import Matrix

Square = Float[Array, "rows rows"]

_FLOOR_IN_EPS = 8
# The largest eigenvalues lose this factor in relative accuracy, and the smallest gain it.
_COMPRESSION = 64
# The refined route diagonalises one row in this many again.
_SHORT_ROWS_ONE_IN = 3


def gram_power(matrix: Matrix, power: Scalar, tolerance: float) -> tuple[Matrix, Scalar]:
    """Map each singular value `s` to `s max(s, floor)^(power - 1)`, up to a common factor.

    A `tolerance` that reaches the floor, as in half precision, cuts the values below it.
    Also returns the rank: the squared norm of the result at power 0, with `s` in units of the
    largest. It is measured on `matrix`, since the small eigenvalues of `G G^T` are rounding.
    """
    preconditioner, (values, vectors) = _gram_function(
        symmetric_product(matrix, matrix), (power - 1) / 2, tolerance
    )
    result = product(preconditioner, matrix)

    def polar_norm(result: Matrix, matrix: Matrix, values: Array, vectors: Square) -> Scalar:
        gain = _gains(values, jnp.asarray(-0.5, values.dtype), tolerance)[2]
        polar = jax.lax.cond(
            power == 0, lambda: result, lambda: product((vectors * gain).T, matrix)
        )
        return jnp.square(polar).sum() / jnp.where(values[-1] == 0, 1, values[-1])

    return result, polar_norm(*jax.lax.stop_gradient((result, matrix, values, vectors)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def refined_power(matrix: Matrix, power: Scalar, tolerance: float) -> tuple[Matrix, Scalar]:
    """`gram_power`, without most of the error that the rounding of `G G^T` causes.

    In the eigenvectors `V` of the rounded Gram matrix, the rows of `Y = V^T G` are nearly
    orthogonal, and `Y Y^T` holds even the short ones to full relative accuracy. Its function is
    that of its diagonal, plus the first-order effect of the other entries. Among the shortest rows
    that would not suffice, so their block is diagonalised again.
    """
    vectors = in_turn(_eigh, symmetric_product(matrix, matrix))[1]
    short, exponent = max(len(matrix) // _SHORT_ROWS_ONE_IN, 1), (power - 1) / 2
    rows = product(vectors.T, matrix)
    gram = symmetric_product(rows, rows)
    turn = in_turn(jnp.linalg.eigh, gram[:short, :short])[1]

    def turned(square: Square, by: Array) -> Square:
        square = square.at[:short].set(dot(by.T, square[:short]))
        return square.at[:, :short].set(dot(square[:, :short], by))

    gram = turned(gram, turn)
    gram /= jnp.where(gram[-1, -1] == 0, 1, gram[-1, -1])
    values, floored, gain = _gains(jnp.diag(gram), exponent, tolerance)
    slopes = divided_differences(values, gain, exponent, (values == floored) & (gain > 0))
    # The gain jumps at a rank tolerance, so no first-order term holds across it.
    function = jnp.where((gain > 0)[:, None] & (gain > 0), slopes * gram, 0)
    function = turned(jnp.where(jnp.eye(len(gram), dtype=bool), gain, function), turn.T)
    polar_gain = _gains(values, jnp.asarray(-0.5, values.dtype), tolerance)[2]
    return product(product(vectors, function), rows), jnp.sum(values * polar_gain**2)


@refined_power.defjvp
def _refined_power_jvp(tolerance: float, primals: tuple, tangents: tuple) -> tuple:
    change = jax.jvp(functools.partial(gram_power, tolerance=tolerance), primals, tangents)[1]
    return refined_power(*primals, tolerance), change


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _gram_function(gram: Square, exponent: Scalar, tolerance: float) -> tuple[Square, tuple]:
    values, vectors = in_turn(_eigh, gram)
    gain = _gains(values, exponent, tolerance)[2]
    return product(vectors * gain, vectors.T), (values, vectors)


def _eigh(gram: Square) -> tuple[Array, Array]:
    """The eigenpairs of `A`, from those of `A (A + shift)^-1`, which has the same vectors.

    LAPACK errs by about `8 eps` of the largest eigenvalue, which is the floor itself. Compressing
    the large eigenvalues first divides that error, near the floor, by about `_COMPRESSION`.
    """
    size = jnp.linalg.norm(gram)
    shift = jnp.where(size == 0, 1, size / _COMPRESSION)
    shifted = gram + shift * jnp.eye(len(gram), dtype=gram.dtype)
    values, vectors = jnp.linalg.eigh(cho_solve(cho_factor(shifted), gram))
    return shift * values / (1 - values), vectors


def _gains(values: Float[Array, " rows"], exponent: Scalar, tolerance: float) -> tuple[Array, ...]:
    """The eigenvalues over the largest, the same floored, and their gains."""
    floor = _FLOOR_IN_EPS * float(jnp.finfo(values.dtype).eps)
    relative = values / jnp.where(values[-1] == 0, 1, values[-1])
    floored = jnp.maximum(relative, floor)
    gain = floored**exponent
    if tolerance**2 >= floor:
        gain = jnp.where((relative <= tolerance**2) & (exponent != 0), 0, gain)
    return relative, floored, gain


@_gram_function.defjvp
def _gram_function_jvp(tolerance: float, primals: tuple, tangents: tuple) -> tuple:
    """Divided differences of the gain, which stay finite where `eigh`'s derivative does not."""
    (gram, exponent), (d_gram, d_exponent) = primals, tangents
    values, vectors = in_turn(_eigh, gram)
    relative, floored, gain = _gains(values, exponent, tolerance)
    inner = product(vectors.T, product(d_gram, vectors)) / jnp.where(values[-1] == 0, 1, values[-1])

    smooth = (relative == floored) & (gain > 0)
    slopes = divided_differences(relative, gain, exponent, smooth)

    # Gains depend on eigenvalues relative to the largest, which moves too.
    by_largest = -jnp.where(smooth, exponent * gain, 0) * inner[-1, -1]
    core = slopes * inner + jnp.diag(by_largest + gain * jnp.log(floored) * d_exponent)
    result = product(vectors * gain, vectors.T)
    factors = values, vectors
    change = product(vectors, product(core, vectors.T))
    return (result, factors), (change, jax.tree.map(jnp.zeros_like, factors))
