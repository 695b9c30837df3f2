"""The spectral density of a symmetric operator, by stochastic Lanczos quadrature.

For a vector `v` of random signs, `v . f(H) v` is an unbiased estimate of `tr f(H)`. Lanczos from
`v` gives the Gauss quadrature rule of that quadratic form (Golub and Welsch, 1969).
"""

import itertools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..._core.checks import as_float, check_count, check_positive
from ..._core.linalg import symmetric
from ..._core.results import AbstractResult, Estimate, Evidence, Status
from ..._core.sharding import memory_budget
from .krylov import Krylov, coarsest_eps, flatten, is_asymmetric
from .three_term import has_room_for, lanczos_steps
from .traced import Operator, TracedOperator, as_operator


class LanczosDensity(AbstractResult):
    """One Gauss quadrature rule of the spectrum per probe.

    Each method returns a mean over the probes and its standard error. `mean` and `density` leave
    out the bias of a finite rule, which is zero for polynomials of degree below `2 steps`.

    Attributes:
        nodes: Ritz values, ascending.
        weights: Squared first components of the Ritz vectors. Each row sums to one.
    """

    nodes: Float[Array, "probes steps"]
    weights: Float[Array, "probes steps"]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)

    def mean(self, function: Callable[[Array], Array]) -> Estimate:
        """The mean of an elementwise `function` over the eigenvalues: `tr f(H) / size`."""
        estimates = jnp.sum(function(self.nodes) * self.weights, axis=-1)
        return Estimate(estimates.mean(-1), estimates.std(-1, ddof=1) / len(self.nodes) ** 0.5)

    def density(self, x: ArrayLike, *, width: ArrayLike | None = None) -> Estimate:
        """The density at `x`, smoothed by a Gaussian of standard deviation `width`.

        By default `width` is the range of the nodes over their number, which hides the ripple of
        the rule.
        """
        if width is None:
            spread = jnp.maximum(jnp.ptp(self.nodes), 1e-3 * jnp.abs(self.nodes).max())
            width = jnp.where(spread > 0, spread, 1) / self.nodes.shape[1]
        check_positive("width", width)
        x = jnp.asarray(as_float("x", x), self.nodes.dtype)[..., None, None]
        return self.mean(lambda nodes: jax.scipy.stats.norm.pdf(x, nodes, width))

    def distribution(self, x: ArrayLike) -> Estimate:
        """The share of eigenvalues at or below `x`. Two errors cover the rule's largest bias.

        That bias is large among many eigenvalues that the steps do not tell apart, as near zero.
        All probes share it, so more steps lower it and more probes do not.
        """
        x = jnp.asarray(as_float("x", x), self.nodes.dtype)[..., None, None]
        share, error = self.mean(lambda nodes: (nodes <= x).astype(nodes.dtype))
        return Estimate(share, jnp.hypot(error, self._largest_bias(x).mean(-1) / 2))

    def _largest_bias(self, x: Float[Array, "*points 1 1"]) -> Float[Array, "*points probes"]:
        """By how much two spectra with the same rule can differ in their share below `x`.

        By the inequalities of Chebyshev, Markov and Stieltjes it is the Christoffel function,
        `1 / sum_i (l_i(x)^2 / weight_i)`, where `l_i` are the Lagrange polynomials of the nodes.
        """
        nodes, limits = self.nodes, jnp.finfo(self.nodes.dtype)
        # A short rule is filled up with weightless copies of its last node, which do not count.
        counts = (self.weights > 0) | (jnp.diff(nodes, prepend=-jnp.inf) > 0)
        # Distances and weights below rounding are raised to it, which can only widen the bound.
        least = jnp.maximum(limits.eps * jnp.abs(nodes).max(), limits.tiny)
        weights = jnp.maximum(self.weights, limits.eps**2)

        def log_distances(one: Array, other: Array) -> Array:
            return jnp.log(jnp.maximum(jnp.abs(one - other), least))

        others = counts[:, None] & ~jnp.eye(nodes.shape[1], dtype=bool)
        denominators = jnp.sum(log_distances(nodes[..., None], nodes[:, None]), -1, where=others)
        to_x = log_distances(x, nodes)
        lagrange = jnp.sum(to_x, -1, keepdims=True, where=counts) - to_x - denominators
        return jnp.exp(-jax.nn.logsumexp(2 * lagrange - jnp.log(weights), -1, where=counts))


def lanczos_density(
    operator: Operator,
    *,
    key: PRNGKeyArray,
    probes: int = 16,
    steps: int = 64,
    max_bytes: float | None = None,
) -> LanczosDensity:
    """Estimate the whole spectrum from `probes * steps` products.

    It holds `steps` vectors, or only three if those would take over a quarter of `max_bytes`.

    Args:
        operator: A symmetric Lineax operator, such as `hessian(...)`, or a matrix.
        key: For the probes, whose entries are random signs.
        probes: At least two. The standard error falls as `(probes * size)^(-1/2)`.
        steps: Nodes per probe, at most the operator's size. They set the resolution.
        max_bytes: Refuse an operator whose vectors would need more memory.
    """
    probes, steps = check_count("probes", probes, 2), check_count("steps", steps)
    return quadrature_rules(as_operator(operator), key, probes, steps, memory_budget(max_bytes))


def quadrature_rules(
    operator: TracedOperator, key: PRNGKeyArray, probes: int, steps: int, max_bytes: float
) -> LanczosDensity:
    """`lanczos_density` for arguments that have been checked."""
    steps = min(steps, operator.in_size())
    if has_room_for(steps + 1, operator, 0, max_bytes):
        nodes, weights, asymmetric = _with_basis(operator, key, probes, steps)
    else:
        rules = [_without_basis(operator, each, steps) for each in jax.random.split(key, probes)]
        nodes, weights, asymmetric = map(jnp.array, zip(*rules))
    status = Status.of("non_finite", where=~jnp.isfinite(nodes).all())
    status = status.then(Status.of("failed_probe", where=asymmetric.any()))
    return LanczosDensity(nodes, weights, status)


def filled(nodes: np.ndarray, weights: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """A shorter rule, with weightless copies of its last node."""
    return np.pad(nodes, (0, steps - len(nodes)), "edge"), np.pad(weights, (0, steps - len(nodes)))


@eqx.filter_jit
def _with_basis(operator: TracedOperator, key: PRNGKeyArray, probes: int, steps: int) -> tuple:
    flat = flatten(operator.mv, operator.in_structure())

    def one_probe(index: Array) -> tuple[Array, Array, Array]:
        sign_key, spare_key = jax.random.split(jax.random.fold_in(key, index))
        signs = jax.random.rademacher(sign_key, (1, flat.size), flat.dtype)
        krylov = Krylov.of(signs / flat.size**0.5, steps).grow(flat.product, spare_key)
        projected = krylov.projected[:steps]
        nodes, vectors = jnp.linalg.eigh(symmetric(projected))
        return nodes, vectors[0] ** 2, is_asymmetric(projected, flat.eps)

    return jax.lax.map(one_probe, jnp.arange(probes))


def _without_basis(operator: TracedOperator, key: PRNGKeyArray, steps: int) -> tuple:
    """One rule. If it ends early it is exact."""
    *_, matrix = (matrix for _, matrix in itertools.islice(lanczos_steps(operator, key), steps))
    values, vectors = matrix.ritz()
    rule = np.array(
        filled(values, vectors[0] ** 2, steps), jnp.result_type("float32", *operator.leaves)
    )
    return *rule, matrix.is_asymmetric(coarsest_eps(operator.leaves), np.abs(values).max())
