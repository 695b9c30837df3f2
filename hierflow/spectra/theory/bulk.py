"""The limiting spectrum of a block-Wishart matrix."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Inexact

from ..._core.checks import as_float, check_count, check_positive, is_traced
from ..._core.linalg import dot, symmetric
from ..._core.results import AbstractResult, Evidence, Status
from ..inputs import as_blocks, as_weights
from .density import BulkSolution, atom_mass, solved_at, values_at
from .equation import Law, make_law
from .gaps import Gap, all_gaps, outer_stop, thin
from .outliers import Outliers, as_equation, find_outliers
from .real_axis import Stop, edge_of

MAX_WIDTH = 32
SEARCH_NODES = 1024


class Edges(AbstractResult):
    """The two ends of the continuous spectrum. They are NaN if the status is not ok."""

    left: Float[Array, ""]
    right: Float[Array, ""]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.THEOREM)


class BlockWishart(eqx.Module):
    """The spectrum of `H = (1/n) sum_i T_i (x) x_i x_i^T` as `n, d -> infinity` at `ratio = n/d`.

    The inputs `x_i` are standard Gaussian and independent of the `m x m` blocks `T_i`. The matrix
    Stieltjes transform `S(z) = (1/n) Tr_d (H - z)^(-1)` solves `K(S) = z I`, where

        K(S) = E[T (I + S T)^(-1)] - S^(-1) / ratio.

    Blocks may be indefinite or singular, the ratio may be below one, and the spectrum may have an
    atom at zero and several bands. Results are those of the discrete law given here, so the
    largest nodes of an unbounded law set its edges: clip such blocks first.

    One Newton step costs `O(N m^4 + m^6)`. `bands`, `outliers` and `thinned` run loops on the
    host. All else works under `jit`, `vmap` and `grad`, and gives NaN there instead of raising.

    Args:
        blocks: Samples or quadrature nodes of `T`, symmetric, `(N, m, m)` with `m <= 32`.
        ratio: `n/d`.
        weights: One per block, not negative. They are normalised, and equal by default.
    """

    blocks: Float[Array, "N m m"]
    ratio: Float[Array, ""]
    weights: Float[Array, " N"]

    def __init__(
        self, blocks: ArrayLike, ratio: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        self.blocks = as_blocks(blocks)
        if self.blocks.shape[1] > MAX_WIDTH:
            raise ValueError(
                f"Blocks can be at most {MAX_WIDTH} x {MAX_WIDTH}, since a Newton step costs "
                f"N m^4, but these have m = {self.blocks.shape[1]}."
            )
        check_positive("ratio", ratio)
        self.ratio = jnp.asarray(as_float("ratio", ratio, 0), self.blocks.dtype)
        self.weights = as_weights(weights, self.blocks)

    @eqx.filter_jit
    def transform(self, stieltjes: ArrayLike) -> Inexact[Array, "m m"]:
        """`K(S)` for a real or complex `m x m` matrix `S`."""
        matrix, shape = jnp.asarray(stieltjes), self.blocks.shape[1:]
        if matrix.shape != shape:
            raise ValueError(f"S must have shape {shape}, but it has shape {matrix.shape}.")
        blocks = symmetric(self.blocks).astype(jnp.result_type(self.blocks, matrix))
        shifted = jnp.eye(len(matrix), dtype=blocks.dtype) + dot(blocks, matrix)
        mean = jnp.sum(self.weights[:, None, None] * jnp.linalg.solve(shifted, blocks), axis=0)
        return mean - jnp.linalg.inv(matrix.astype(blocks.dtype)) / self.ratio

    def solve_edges(self) -> Edges:
        """Both edges with a status, which `edges` turns into an error."""
        law = self._law()
        return _edges(law, outer_stop(law, -1), outer_stop(law, 1))

    def edges(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """`(left, right)`: the ends of the continuous spectrum. An atom at zero may lie outside."""
        found = self.solve_edges()
        _raise_if_failed(found.status, "The search for the bulk's edges")
        return found.left, found.right

    def solve(self, x: ArrayLike) -> BulkSolution:
        """All that is known at real `x` of any shape, with a status for each point."""
        return values_at(self._law(), as_float("x", x), logarithm=True)

    def density(self, x: ArrayLike) -> Float[Array, "*points"]:
        """`ratio / (pi m) Im tr S(x + i0)`: the continuous part alone, without smoothing."""
        return solved_at(self._law(), as_float("x", x), logarithm=False).density

    def distribution(self, x: ArrayLike) -> Float[Array, "*points"]:
        """The share of eigenvalues at or below `x`, in closed form from `S(x)`."""
        return solved_at(self._law(), as_float("x", x), logarithm=True).distribution

    def log_potential(self, x: ArrayLike) -> Float[Array, "*points"]:
        """The limit of `log |det(H - x)| / (m d)`, in closed form from `S(x)`."""
        return solved_at(self._law(), as_float("x", x), logarithm=True).log_potential

    def stieltjes(self, z: ArrayLike) -> Complex[Array, "*points m m"]:
        """`S(z)` at complex `z`. On the real axis it is the limit from above."""
        z = jnp.asarray(z)
        below = z.imag < 0
        above = jnp.where(below, z.conj(), z)
        upper = solved_at(self._law(), above, logarithm=False).stieltjes
        if not is_traced(upper) and np.isnan(upper).any():
            raise ValueError("S has a pole at z = 0, where the spectrum has an atom.")
        return jnp.where(below[..., None, None], upper.conj(), upper)

    def atom(self) -> Float[Array, ""]:
        """The mass at zero, which is at least `1 - ratio E[rank T] / m`."""
        mass, ok = atom_mass(self._law())
        what = "Separating the atom from the bands, which float64 does best,"
        _raise_if_failed(Status.of("not_converged", where=~ok), what)
        return mass

    def bands(
        self, *, connected: bool = False, search_nodes: int = SEARCH_NODES
    ) -> Float[Array, "bands 2"]:
        """The intervals that carry the continuous spectrum, from left to right.

        Args:
            connected: Whether the nodes sample a continuous law, such as a function of Gaussians.
                In its tails the nodes are sparse and each makes a band of its own. This ignores
                the gaps that cut off fewer than 3% of the nodes.
            search_nodes: Gaps are looked for on `thinned(search_nodes)`, then confirmed and
                measured on all nodes. One narrower than 0.001 of the bulk can be missed.
        """
        law, gaps = self._gaps(connected, search_nodes)
        ends = [gap[side].edge for gap in gaps for side in sorted(gap)]
        return jnp.asarray(np.array(ends, law.scale.dtype).reshape(-1, 2) * np.asarray(law.scale))

    def outliers(
        self,
        z: ArrayLike,
        *,
        other: ArrayLike | None = None,
        mixed: ArrayLike | None = None,
        head_hessian: ArrayLike | None = None,
        critical_ratios: bool = False,
        connected: bool = False,
        search_nodes: int = SEARCH_NODES,
    ) -> Outliers:
        """The eigenvalues that a signal sector detaches, on both sides and in every gap.

        They are the roots of `det M(x)`. For the columns of `W` along `z` alone,
        `M(x) = E[T (I + S T)^(-1) (x) z z^T] - x I`. Between them, `z` and `other` must hold every
        input direction on which the blocks depend, or the locations are wrong.

        Args:
            z: White teacher coordinates, `(N, k)`, paired with the blocks.
            other: White coordinates, `(N, r)`, of further directions that the blocks depend on.
            mixed: For `p` finite parameters, the loss's derivative in them and `h`, `(N, p, m)`.
            head_hessian: The mean Hessian in the finite parameters, `(p, p)`.
            critical_ratios: Also find the ratio at which each outlier detaches, to 1e-4. That
                costs about five edge searches for each.
            connected: As in `bands`.
            search_nodes: As in `bands`.
        """
        equation, k = as_equation(self.blocks, self.weights, z, other, mixed, head_hessian)
        gaps = self._gaps(connected, search_nodes)[1]
        return find_outliers(self._law, float(self.ratio), gaps, equation, k, critical_ratios)

    def thinned(self, nodes: int) -> "BlockWishart":
        """A law on at most `nodes` of the blocks, for a quick density. Large blocks stay in."""
        _refuse_tracing(self, "thinned")
        if check_count("nodes", nodes) >= len(self.blocks):
            return self
        blocks = np.asarray(self.blocks)
        drawn, weights = thin(blocks, np.asarray(self.weights), nodes)
        return BlockWishart(blocks[drawn], self.ratio, weights)

    def _law(self, ratio: float | None = None, scale: Array | None = None) -> Law:
        given = jnp.asarray(self.ratio if ratio is None else ratio, self.blocks.dtype)
        return make_law(self.blocks, self.weights, given, scale=scale)

    def _gaps(self, connected: bool, search_nodes: int) -> tuple[Law, list[Gap]]:
        _refuse_tracing(self, "bands and outliers")
        law, coarse = self._law(), self.thinned(check_count("search_nodes", search_nodes))
        # In the same units, solutions pass from one law to the other.
        search = law if coarse is self else coarse._law(scale=law.scale)
        return law, all_gaps(law, search, connected)


@jax.jit
def _edges(law: Law, left: Stop, right: Stop) -> Edges:
    ok = left.ok & right.ok
    low, high = (jnp.where(ok, edge_of(law, stop), jnp.nan) for stop in (left, right))
    return Edges(low, high, Status.of("not_converged", where=~ok))


def _raise_if_failed(status: Status, what: str) -> None:
    if not is_traced(status):
        status.raise_if_failed(what)


def _refuse_tracing(bulk: BlockWishart, what: str) -> None:
    if is_traced(bulk):
        raise TypeError(f"Call {what} outside jit, vmap and grad: the loops run on the host.")
