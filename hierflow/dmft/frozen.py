"""Linear regression on frozen random features: the benchmark in which no feature moves."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._core.checks import as_float, check_count, check_key, check_memory, check_positive, is_traced
from .._core.linalg import dot, inner
from .._core.results import AbstractResult, Evidence, Status
from .._core.sharding import memory_budget
from .._core.trees import blank
from .results import with_errors
from .spectrum import Spectrum


class FrozenCurves(AbstractResult):
    """Learning curves on frozen features, averaged over data sets. Entry `t` is after `t` steps.

    The theory has no sampling error, so its `x_error` fields are zero.

    Attributes:
        train_loss: Half the mean squared residual on the training set.
        test_loss: The same on unseen samples, label noise included.
        modes: The indices, into the spectrum, of the modes that are followed.
        mode_mean: `E[w*_i - w_i]` for each of them. The theory gives `w*_i g_i(t)`.
        mode_square: `E[(w*_i - w_i)^2]`. Mode `i` adds `lambda_i / 2` times it to the test loss.
        response: The renormalised response `R(t)`, which is `1, 0, 0, ...` with unlimited data.
            Only the theory has it.
        status: "diverged" from the step at which the learning rate proves too large. Later
            entries are NaN.
    """

    train_loss: Float[Array, " time"]
    train_loss_error: Float[Array, " time"]
    test_loss: Float[Array, " time"]
    test_loss_error: Float[Array, " time"]
    modes: Int[Array, " followed"]
    mode_mean: Float[Array, "time followed"]
    mode_mean_error: Float[Array, "time followed"]
    mode_square: Float[Array, "time followed"]
    mode_square_error: Float[Array, "time followed"]
    response: Float[Array, " time"] | None
    status: Status
    evidence: Evidence = eqx.field(static=True)


def frozen_features(
    spectrum: Spectrum | ArrayLike,
    *,
    samples: int,
    learning_rate: ArrayLike,
    steps: int,
    noise: ArrayLike = 0.0,
    modes: ArrayLike | None = None,
    max_bytes: float | None = None,
) -> FrozenCurves:
    """Predict gradient descent from zero on `samples` examples of Gaussian frozen features.

    The modes couple only through one response, as in Kramp, Lindner and Helias (arXiv 2602.23039):

        g_i(t+1) = g_i(t) - eta lambda_i sum_{s<=t} R(t-s) g_i(s)
        R(t) = -sum_{s=1..t} K(s) R(t-s),    K(t+1) = (eta/n) sum_i lambda_i g_i(t)

    It neglects terms of order `1/samples`. The time is of order `(modes + steps) * steps^2`, and a
    loss is resolved down to the rounding of the initial loss.

    Args:
        spectrum: A `Spectrum`, or just the variances.
        samples: The size `n` of the training set.
        learning_rate: The step `eta` on half the mean squared error.
        steps: The number of updates.
        noise: The standard deviation of the label noise.
        modes: Indices into the spectrum to follow. By default up to eight, evenly spaced in log.
        max_bytes: As in `hf.evolve`.
    """
    setting = _checked(spectrum, samples, learning_rate, steps, noise, modes)
    entries, times = setting.spectrum.variances.size, setting.steps + 1
    needed = setting.rate.dtype.itemsize * times * (4 * entries + 24 * times)
    check_memory(
        needed, memory_budget(max_bytes), "use fewer steps, or a spectrum with a resolution"
    )
    # As an array, the sample count can change without a new compilation.
    return _predict(setting._replace(samples=jnp.asarray(float(samples), setting.rate.dtype)))


def simulate_frozen(
    spectrum: Spectrum | ArrayLike,
    *,
    samples: int,
    learning_rate: ArrayLike,
    steps: int,
    key: PRNGKeyArray,
    noise: ArrayLike = 0.0,
    modes: ArrayLike | None = None,
    seeds: int = 64,
    max_bytes: float | None = None,
) -> FrozenCurves:
    """The direct solution that `frozen_features` predicts, averaged over `seeds` data sets.

    The other arguments are those of `frozen_features`. Every entry of the spectrum must be a single
    mode. Each data set takes time of order `samples * modes * steps`.
    """
    setting = _checked(spectrum, samples, learning_rate, steps, noise, modes)
    counts, seeds = setting.spectrum.counts, check_count("seeds", seeds)
    check_key(key)
    if not is_traced(counts) and np.any(np.asarray(counts) != 1):
        raise ValueError("A direct solution needs every mode: use a spectrum without counts.")
    numbers = 4 * samples * counts.size + 3 * seeds * (steps + 1) * (setting.modes.size + 1)
    check_memory(counts.itemsize * numbers, memory_budget(max_bytes), "use fewer samples or modes")
    return _simulate(setting, jax.random.split(key, seeds))


class _Setting(NamedTuple):
    spectrum: Spectrum
    samples: int | Array
    rate: Array
    steps: int
    noise: Array
    modes: Array


def _checked(
    spectrum: Spectrum | ArrayLike,
    samples: int,
    rate: ArrayLike,
    steps: int,
    noise: ArrayLike,
    modes: ArrayLike | None,
) -> _Setting:
    spectrum = spectrum if isinstance(spectrum, Spectrum) else Spectrum(spectrum)
    size, dtype = spectrum.variances.size, spectrum.variances.dtype
    check_positive("learning_rate", rate)
    check_positive("noise", noise, allow_zero=True)
    modes = np.unique(np.geomspace(1, size, 8).round().astype(int)) - 1 if modes is None else modes
    indices = [check_count("Each index in modes", mode, 0) for mode in np.ravel(modes)]
    if indices and max(indices) >= size:
        raise ValueError(f"modes holds {max(indices)}, but the spectrum has only {size} entries.")
    return _Setting(
        spectrum,
        check_count("samples", samples),
        as_float("learning_rate", rate, 0).astype(dtype),
        check_count("steps", steps, 0),
        as_float("noise", noise, 0).astype(dtype),
        jnp.asarray(indices, jnp.int32),
    )


def _toeplitz(series: Float[Array, " time"]) -> Float[Array, "time time"]:
    """The matrix of causal convolution with `series`."""
    lags = jnp.arange(len(series))[:, None] - jnp.arange(len(series))
    return jnp.where(lags >= 0, series[lags], 0)


def _propagators(setting: _Setting) -> tuple[Float[Array, "time modes"], Float[Array, " time"]]:
    """`g_i(t)` and `R(t)`. Entries that the loop has not reached are zero, so sums are causal."""
    spectrum, times, dtype = setting.spectrum, setting.steps + 1, setting.rate.dtype
    rates = setting.rate * spectrum.variances

    def advance(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        g, kernel, response = state
        backwards = jnp.roll(response[::-1], step + 1)
        following = g[step] - rates * dot(backwards, g)
        # kernel[s] holds K(s + 1).
        kernel = kernel.at[step].set(dot(rates * spectrum.counts, g[step]) / setting.samples)
        response = response.at[step + 1].set(-dot(backwards, kernel))
        return g.at[step + 1].set(following), kernel, response

    zero = jnp.zeros(times, dtype)
    start = jnp.zeros((times, len(rates)), dtype).at[0].set(1), zero, zero.at[0].set(1)
    g, _, response = jax.lax.fori_loop(0, setting.steps, advance, start)
    return g, response


def _renew(source: Array, feedback: Array, lost: Array) -> Float[Array, "time time"]:
    """Solve `C(t,s) = source(t,s) + sum_{a,b>=1} feedback(a-1,b-1) C(t-a,s-b)` row by row.

    `C` is held at zero from the first `lost` step. A transform would spread the rounding and the
    overflow of its large entries over the earlier steps.
    """
    times, beyond = len(source), lost[:, None] | lost
    transform = functools.partial(jnp.fft.rfft, n=2 * times)  # Padded, so that nothing wraps.
    feedback = jnp.where(beyond[1:, 1:], 0, feedback[:-1, :-1])
    delayed = transform(jnp.pad(feedback, ((0, 1), (1, 0))))

    def advance(recent: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        echo = jnp.fft.irfft(jnp.sum(delayed * recent, axis=0), 2 * times)[:times]
        row = jnp.where(given[1], 0, given[0] + echo)
        return jnp.concatenate([transform(row)[None], recent[:-1]]), row

    return jax.lax.scan(advance, jnp.zeros_like(delayed), (source, beyond))[1]


@eqx.filter_jit
def _predict(setting: _Setting) -> FrozenCurves:
    """The curves, from the correlations `C` of the errors on new and `D` on training samples.

    With `*` for causal convolution, the equations of the manual's mathematics page are

        C = sigma^2 + sum_i lambda_i w*_i^2 g_i g_i^T + A * D,      D = R C R^T,
        A = (eta^2 / n) sum_i lambda_i^2 g_i g_i^T.
    """
    spectrum, modes = setting.spectrum, setting.modes
    g, response = _propagators(setting)
    # A stable run has |g| <= 1.
    lost = jnp.cumsum(~(jnp.max(jnp.abs(g), axis=1) <= 2)) > 0
    g, response = jnp.where(lost[:, None], 0, g), jnp.where(lost, 0, response)
    convolve, weights = _toeplitz(response), spectrum.counts * spectrum.variances
    source = setting.noise**2 + inner(g * weights * spectrum.teacher**2, g)
    # A rate so large that its square overflows is lost at the first step, before it is used.
    gains = jnp.where(lost[1:2].any(), 0, setting.rate**2) * spectrum.variances / setting.samples
    # Convolutions commute, so `A * D` is `(R A R^T) * C`, which closes the equation for `C`.
    spread = dot(convolve, g)
    errors = _renew(source, inner(spread * weights * gains, spread), lost)
    residuals = inner(dot(convolve, errors), convolve)

    def variance(propagator: Array) -> Array:
        """Up to its gain, that of a mode which the samples' noise, of covariance `D`, drives."""
        matrix = _toeplitz(jnp.pad(propagator[:-1], (1, 0)))
        return jnp.sum(dot(matrix, residuals) * matrix, axis=1)

    mean = g[:, modes] * spectrum.teacher[modes]
    curves = {
        "train_loss": jnp.maximum(jnp.diag(residuals), 0) / 2,
        "test_loss": jnp.maximum(jnp.diag(errors), 0) / 2,
        "mode_mean": mean,
        "mode_square": mean**2 + gains[modes] * jax.lax.map(variance, g[:, modes].T).T,
    }
    curves = jax.tree.map(lambda curve: curve[None], curves)
    return _summarise(curves, lost, modes, jnp.where(lost, jnp.nan, response))


@eqx.filter_jit
def _simulate(setting: _Setting, keys: PRNGKeyArray) -> FrozenCurves:
    variances, samples, modes = setting.spectrum.variances, int(setting.samples), setting.modes

    def one(key: PRNGKeyArray) -> dict[str, Array]:
        normals = jax.random.normal(key, (samples, len(variances) + 1), variances.dtype)
        x, noise = normals[:, 1:] * jnp.sqrt(variances), setting.noise * normals[:, 0]

        def advance(miss: Array, _: None) -> tuple[Array, dict[str, Array]]:
            residual = dot(x, miss) + noise
            return miss - setting.rate * dot(residual, x) / samples, {
                "train_loss": jnp.mean(residual**2) / 2,
                "test_loss": (setting.noise**2 + dot(variances, miss**2)) / 2,
                "mode_mean": miss[modes],
                "mode_square": miss[modes] ** 2,
            }

        return jax.lax.scan(advance, setting.spectrum.teacher, length=setting.steps + 1)[1]

    curves = jax.lax.map(one, keys)
    return _summarise(curves, jnp.zeros(setting.steps + 1, bool), modes, None)


def _summarise(
    curves: dict[str, Array], lost: Array, modes: Array, response: Array | None
) -> FrozenCurves:
    # With a stable step the train loss never rises.
    train = curves["train_loss"]
    lost = jnp.cumsum(lost | ~(train <= 2 * train[:, :1]).all(0)) > 0
    fields = blank(with_errors(curves, exact=response is not None), lost)
    status = Status.of("diverged", where=lost.any(), step=jnp.argmax(lost))
    evidence = Evidence.MEASUREMENT if response is None else Evidence.CONJECTURE
    return FrozenCurves(**fields, modes=modes, response=response, status=status, evidence=evidence)
