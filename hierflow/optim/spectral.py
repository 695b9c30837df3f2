"""The spectral map `P diag(s) Q^T -> P diag(s^a) Q^T` at unit RMS."""

import functools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from .._core.checks import as_float, check_choice, check_finite, check_positive, is_traced
from .routes import Method, map_stack


def spectral_power(
    matrix: Float[ArrayLike, "*batch m n"],
    power: Float[ArrayLike, "*#batch"],
    *,
    method: Method = "accurate",
    tolerance: float | None = None,
) -> Float[Array, "*batch m n"]:
    """Raise the singular values of `matrix` to `power`, and rescale to unit root mean square.

    `P diag(s) Q^T` becomes a multiple of `P diag(s^power) Q^T`. Power 0 is the polar factor of
    Muon, and power 1 only normalises. Singular values below the rank tolerance stay zero, and the
    zero matrix maps to zero. The cost is `O(m n min(m, n))`.

    Forward and reverse derivatives in both arguments are finite at repeated singular values. At
    deficient rank they are those of the map at that rank. Second derivatives need distinct,
    non-zero singular values.

    Args:
        matrix: The map acts on the last two axes, and on each matrix of a stack alone.
        power: Any real number, or one for each matrix. It may be traced.
        method: `"accurate"` uses an SVD; `"svd"` and `"jacobi"` name its two routes. `"fast"` picks
            an approximate route by shape, dtype and platform; `"gram"`, `"polynomial"` and
            `"polynomial_bfloat16"` name them. The polynomial routes need a power in [0, 1].
            `"refined"` is `"gram"` at the accuracy of an SVD, up to a condition number of 1,000
            in float32.
        tolerance: The rank tolerance, relative to the largest singular value. The default is
            5.7e-14 in float64, 9.5e-7 in float32, 9.8e-4 in float16 and 7.8e-3 in bfloat16.

    Returns:
        An array with the shape and dtype of `matrix`. Inside `jit` or `vmap`, where nothing can be
        raised, a matrix that is not finite or whose factorisation fails comes back as all NaN.

    Raises:
        ValueError: If an input is not finite or has the wrong shape.
        RuntimeError: If the factorisation fails.
    """
    matrix = as_float("matrix", matrix)
    with jax.ensure_compile_time_eval():  # A known power can then be checked inside `jit` too.
        power = as_float("power", power)
    if matrix.ndim < 2:
        raise ValueError(f"matrix must have at least 2 axes, but it has shape {matrix.shape}.")
    batch = matrix.shape[:-2]
    misfits = [p not in (1, b) for p, b in zip(power.shape[::-1], batch[::-1])]
    if power.ndim > len(batch) or any(misfits):
        raise ValueError(
            f"power must be a scalar or hold one value for each matrix, but it has shape "
            f"{power.shape} and matrix has shape {matrix.shape}."
        )
    check_method(method, tolerance)
    check_finite("power", power)
    check_power("power", power, method)
    check_finite("matrix", matrix)
    if not matrix.size:
        return matrix
    result = _spectral_power(matrix, power, method, tolerance and float(tolerance))
    if not is_traced(result) and np.isnan(result).any():
        raise RuntimeError(
            f"The factorisation of a finite matrix of shape {matrix.shape} failed with "
            f"method={method!r}. Try another method, or float64."
        )
    return result


def check_method(method: str, tolerance: float | None) -> None:
    """Refuse an unknown route, or a rank tolerance that would cut every singular value."""
    check_choice("method", method, get_args(Method))
    if tolerance is None:
        return
    if is_traced(tolerance) or np.ndim(tolerance):
        raise TypeError("tolerance must be one plain number; it cannot be traced.")
    check_positive("tolerance", tolerance, allow_zero=True)
    if tolerance >= 1:
        raise ValueError(f"tolerance is relative and must be below 1, but it is {tolerance}.")
    if method.startswith("polynomial"):
        raise ValueError(f"method={method!r} has a fixed rank tolerance; leave tolerance out.")


def check_power(name: str, power: ArrayLike, method: str) -> None:
    """Refuse a power that the route cannot take."""
    if method.startswith("polynomial") and not is_traced(power):
        values = np.asarray(power, dtype=float)
        if ((values < 0) | (values > 1)).any():
            raise ValueError(f"method={method!r} needs {name} in [0, 1], but it is {values}.")


def working_dtype(stored: ArrayLike | DTypeLike) -> np.dtype:
    """Half precision is stored, but computed in float32."""
    dtype = jnp.result_type(stored)
    return np.dtype(dtype if jnp.finfo(dtype).bits >= 32 else np.float32)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _spectral_power(matrix: Array, power: Array, method: str, tolerance: float | None) -> Array:
    tall, dtype = matrix.shape[-2] > matrix.shape[-1], working_dtype(matrix.dtype)
    wide = (matrix.mT if tall else matrix).astype(dtype)
    powers = jnp.broadcast_to(power.astype(dtype), matrix.shape[:-2]).ravel()
    stack = wide.reshape(-1, *wide.shape[-2:])
    result = map_stack(stack, powers, method, tolerance, matrix.dtype).matrix.reshape(wide.shape)
    return (result.mT if tall else result).astype(matrix.dtype)
