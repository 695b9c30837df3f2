"""The spectral density of a symmetric operator, by stochastic Lanczos quadrature."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..._core.checks import MAX_BYTES, as_float, check_count, check_memory, check_positive
from ..._core.linalg import symmetric
from ..._core.results import AbstractResult, Estimate, Evidence, Status
from .krylov import Operator, as_operator, basis_bytes, extend, flatten, is_asymmetric


class LanczosDensity(AbstractResult):
    """One Gauss quadrature rule of the spectrum per probe.

    Each method returns a mean over the probes and its standard error. The error leaves out the
    bias of a finite rule, which is zero for polynomials of degree below `2 steps`.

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
        """The share of eigenvalues at or below `x`. Its bias is at most the weight of one node."""
        x = as_float("x", x)[..., None, None]
        return self.mean(lambda nodes: (nodes <= x).astype(nodes.dtype))


def lanczos_density(
    operator: Operator,
    *,
    key: PRNGKeyArray,
    probes: int = 16,
    steps: int = 64,
    max_bytes: float = MAX_BYTES,
) -> LanczosDensity:
    """Estimate the whole spectrum from `probes * steps` products, holding `steps` vectors.

    Args:
        operator: A symmetric Lineax operator, such as `hessian(...)`, or a matrix.
        key: For the probes, whose entries are random signs.
        probes: At least two. The standard error falls as `(probes * size)^(-1/2)`.
        steps: Nodes per probe, at most the operator's size. They set the resolution.
        max_bytes: Refuse a basis that would need more memory.
    """
    operator, probes = as_operator(operator), check_count("probes", probes, 2)
    steps = min(check_count("steps", steps), operator.in_size())
    check_memory(basis_bytes(operator, steps + 1), max_bytes, "lower steps")
    return _quadrature(operator, key, probes, steps)


@eqx.filter_jit
def _quadrature(
    operator: lx.AbstractLinearOperator, key: PRNGKeyArray, probes: int, steps: int
) -> LanczosDensity:
    flat = flatten(operator)

    def one_probe(index: Array) -> Array:
        keys = jax.random.split(jax.random.fold_in(key, index), steps + 1)
        signs = jax.random.rademacher(keys[0], (flat.size,), flat.dtype)
        basis = jnp.zeros((steps + 1, flat.size), flat.dtype).at[0].set(signs / flat.size**0.5)
        grow = lambda basis, row: extend(basis, row + 1, flat.product(basis[row]), keys[row + 1])
        return jax.lax.scan(grow, basis, jnp.arange(steps))[1][:, :steps]

    with jax.default_matmul_precision("highest"):
        projected = jax.lax.map(one_probe, jnp.arange(probes))
    nodes, vectors = jax.lax.map(jnp.linalg.eigh, symmetric(projected))
    asymmetric = jax.vmap(lambda matrix: is_asymmetric(matrix, flat.eps))(projected).any()
    status = Status.of("non_finite", where=~jnp.isfinite(projected).all())
    return LanczosDensity(
        nodes, vectors[:, 0] ** 2, status.then(Status.of("failed_probe", where=asymmetric))
    )
