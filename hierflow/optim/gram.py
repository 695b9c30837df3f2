"""The spectral map as `(G G^T)^((a - 1) / 2) G`, from one symmetric eigendecomposition.

Forming `G G^T` squares the condition number, so eigenvalues below `8 eps` of the largest are
rounding. They are raised to that floor, which leaves the map linear in the directions it cannot
resolve and keeps the null space of a low-rank matrix empty.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, ArrayLike, Float

from .._core.jaxlib import in_turn
from .._core.linalg import dot
from .._core.matrices import divided_differences
from .batching import product, symmetric_product
from .exact import Scalar
from .factorise import Matrix

Square = Float[Array, "rows rows"]

# A decomposition errs by about this many `eps` of the largest eigenvalue.
ROUNDINGS = 8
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
    gram = symmetric_product(matrix, matrix)
    preconditioner, *pairs = floored_power(gram, (power - 1) / 2, 0.0, tolerance, _eigh)
    result = product(preconditioner, matrix)
    mapped, matrix, (values, vectors) = jax.lax.stop_gradient((result, matrix, pairs))
    gain = _gains(values, -0.5, 0.0, tolerance)[1]
    polar = jax.lax.cond(power == 0, lambda: mapped, lambda: product((vectors * gain).T, matrix))
    return result, jnp.square(polar).sum() / _largest(values)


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
    gram /= _largest(jnp.diag(gram))
    values, gain, is_smooth = _gains(jnp.diag(gram), exponent, 0.0, tolerance)
    slopes = divided_differences(values, gain, exponent, is_smooth)
    # The gain jumps at a rank tolerance, so no first-order term holds across it.
    function = jnp.where((gain > 0)[:, None] & (gain > 0), slopes * gram, 0)
    function = turned(jnp.where(jnp.eye(len(gram), dtype=bool), gain, function), turn.T)
    polar_gain = _gains(values, -0.5, 0.0, tolerance)[1]
    return product(product(vectors, function), rows), jnp.sum(values * polar_gain**2)


@refined_power.defjvp
def _refined_power_jvp(tolerance: float, primals: tuple, tangents: tuple) -> tuple:
    change = jax.jvp(functools.partial(gram_power, tolerance=tolerance), primals, tangents)[1]
    return refined_power(*primals, tolerance), change


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def floored_power(
    gram: Square, exponent: Scalar, floor: ArrayLike, tolerance: float, eigh: Callable
) -> tuple[Square, Array, Square]:
    """A power of `gram` over its largest eigenvalue, and the eigenpairs that `eigh` finds.

    Eigenvalues are first raised to `floor` times the largest, or to their rounding if that is more.
    The eigenvectors have no derivative.
    """
    values, vectors = in_turn(eigh, gram)
    gain = _gains(values, exponent, floor, tolerance)[1]
    return product(vectors * gain, vectors.T), values, vectors


@floored_power.defjvp
def _floored_power_jvp(tolerance: float, eigh: Callable, primals: tuple, tangents: tuple) -> tuple:
    """Divided differences of the gain, which stay finite where `eigh`'s derivative does not."""
    (gram, exponent, floor), (d_gram, *rest) = primals, tangents
    values, vectors = in_turn(eigh, gram)
    rotated = product(vectors.T, product(d_gram, vectors))
    # A gain moves with its own eigenvalue, the largest one, the exponent and the floor.
    # Scaling comes first, since the derivative of a quotient squares its divisor.
    gains, largest = functools.partial(_gains, tolerance=tolerance), _largest(values)
    point, d_values = (values / largest, exponent, floor), jnp.diag(rotated)
    (relative, gain, is_smooth), (_, d_gain, _) = jax.jvp(gains, point, (d_values / largest, *rest))
    core = divided_differences(relative, gain, exponent, is_smooth) * (rotated / largest)
    core = jnp.where(jnp.eye(len(gram), dtype=bool), d_gain, core)
    result, change = product(vectors * gain, vectors.T), product(vectors, product(core, vectors.T))
    return (result, values, vectors), (change, d_values, jnp.zeros_like(vectors))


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


def _gains(values: Array, exponent: ArrayLike, floor: ArrayLike, tolerance: float) -> tuple:
    """The eigenvalues over the largest, their gains, and which are neither floored nor cut."""
    rounding = ROUNDINGS * float(jnp.finfo(values.dtype).eps)
    relative = values / _largest(values)
    floored = jnp.maximum(relative, jnp.maximum(jnp.asarray(floor, values.dtype), rounding))
    gain = floored**exponent
    if tolerance**2 >= rounding:
        gain = jnp.where((relative <= tolerance**2) & (exponent != 0), 0, gain)
    return relative, gain, (relative == floored) & (gain > 0)


def _largest(values: Float[Array, " rows"]) -> Scalar:
    """The last of rising eigenvalues, as a divisor: one for a zero matrix."""
    return jnp.where(values[-1] == 0, 1, values[-1])
