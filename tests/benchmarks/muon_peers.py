"""Two published iterations for the polar factor, as peers for `muon_large`.

Polar Express: Amsel, Persson, Musco and Gower, arXiv 2505.16932. Each step applies the odd quintic
that is closest to one on the interval that holds the singular values so far.

Gram Newton-Schulz: Zhang, Amsel, Chen and Dao (2026), dao-lab.ai/blog/2026/gram-newton-schulz. The
same polynomials act on the small matrix `X X^T`, with restarts against the growth of rounding.

Both get hierflow's product for symmetric results, which stands in for their symmetric kernels.
"""

import jax.numpy as jnp
import numpy as np

from hierflow.optim.batching import symmetric_product

CUSHION = 0.02407327424182761
"""The paper fits no lower than this share of the interval's top, so that no value nears zero."""

SAFETY = 1.01
"""Every step but the last takes `x / SAFETY`, since rounding may push a value past the interval."""


def apply(quintic, x):
    return x * np.polyval(quintic[::-1], x * x)


def closest_quintic(low, high):
    """By the exchange algorithm: the error alternates at both ends and at the two extrema."""
    if high - low < 1e-5 * high:
        return np.array([15, -10, 3]) / 8 / high ** np.array([1, 3, 5])
    points = np.linspace(low, high, 4)
    for _ in range(12):
        system = np.column_stack([points, points**3, points**5, [1, -1, 1, -1]])
        quintic = np.linalg.solve(system, np.ones(4))[:3]
        points[1:3] = np.sort(np.sqrt(np.roots(quintic[::-1] * [5, 3, 1]).real))
    return quintic


def quintics(steps, low, safety=SAFETY):
    """The coefficients of `x`, `x^3` and `x^5` at each step, for singular values in `[low, 1]`."""
    found, high = [], 1.0
    for step in range(steps):
        quintic = closest_quintic(max(low, CUSHION * high), high)
        quintic *= 2 / (apply(quintic, low) + apply(quintic, high))
        low = apply(quintic, low)
        high = 2 - low
        found.append(quintic / (safety if step < steps - 1 else 1) ** np.array([1, 3, 5]))
    return np.array(found)


def published_gram_schedule():
    """Five steps of Polar Express from 1e-3, each with the authors' safety factor of 1.05."""
    return quintics(5, 1e-3, safety=1.0) / 1.05 ** np.array([1, 3, 5])


def tuned_quintics(steps, values, norm=2):
    """With the lower bound and the safety factor that suit these singular values best."""

    def error(schedule):
        x = values / np.linalg.norm(values, norm) / SAFETY
        for quintic in schedule:
            x = apply(quintic, x)
        return np.std(x) / np.mean(x)

    lows = np.geomspace(1e-6, 1e-1, 41)
    return min((quintics(steps, low, s) for low in lows for s in (SAFETY, 1.0001)), key=error)


def polar_express(matrix, schedule):
    x = matrix / (SAFETY * jnp.linalg.norm(matrix))
    for a, b, c in schedule.tolist():
        gram = symmetric_product(x, x)
        x = a * x + (b * gram + c * symmetric_product(gram, gram)) @ x
    return x


def gram_newton_schulz(matrix, schedule, restarts=(), tight=False):
    """With `Z = a + b R + c R^2`, a step is `Q <- Q Z` and `R <- Z R Z`. All of these commute.

    `tight` scales by the Schatten 8-norm, as hierflow's polynomial route does. The first step's
    products give it for nothing, and it starts the small singular values higher.
    """
    x = matrix / (SAFETY * jnp.linalg.norm(matrix))
    identity = jnp.eye(len(x), dtype=x.dtype)
    for stretch in np.split(schedule, restarts):
        gram, total = symmetric_product(x, x), None
        for index, (a, b, c) in enumerate(stretch.tolist()):
            square = symmetric_product(gram, gram)
            if tight:
                scale, tight = jnp.sum(square**2) ** (-1 / 8) / SAFETY, False
                x, gram, square = scale * x, scale**2 * gram, scale**4 * square
            factor = a * identity + b * gram + c * square
            total = factor if total is None else symmetric_product(total, factor)
            if index < len(stretch) - 1:
                gram = symmetric_product(factor, symmetric_product(gram, factor))
        x = total @ x
    return x
