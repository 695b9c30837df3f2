"""One call from a student, a teacher and a ratio to the predicted spectrum."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..._core.checks import check_choice, check_count, check_finite
from ..._core.gaussian import sobol_normals
from ..._core.indexing import check_indices
from ..._core.results import AbstractResult, Estimate, Evidence, Status
from ..._core.tracing import one_trace
from ...models import HermiteTable, Teacher, ThreeLayer, loss_view
from ..blocks import Blocks, Loss, WithHead, hessian_blocks, unbounded_sides
from ..inputs import as_working_float, outside_factor
from .bulk import BlockWishart
from .outliers import Outliers

MAX_SAMPLES = 2**22
_PARTS = ("locations", "overlaps", "teacher_overlaps", "other_overlaps", "head_overlaps")


class Prediction(AbstractResult):
    """The spectrum of the fresh-sample Hessian in all parameters, as `d -> infinity`.

    The outlier fields are those of `Outliers`. `estimate(name)` pairs one with the standard error
    that the finite number of nodes leaves. Raw blocks that grow without bound have
    no edges: the status is then "unreliable", the edges are NaN and no outlier is listed.
    `hessian_spectrum` gives the side on which such blocks are bounded.

    Attributes:
        label: `"raw"`, or for example `"clipped at 20"`.
        bulk: For the density, distribution function, bands and atom.
        edges: `(left, right)`.
        clipped_fraction: The probability that a block is changed by the clip.
        clip_effect: The operator norm of the mean change of the blocks.
    """

    label: str = eqx.field(static=True)
    bulk: BlockWishart = eqx.field(repr=False)
    edges: Float[Array, " 2"]
    locations: Float[Array, " outliers"]
    overlaps: Float[Array, " outliers"]
    teacher_overlaps: Float[Array, " outliers"]
    other_overlaps: Float[Array, " outliers"]
    head_overlaps: Float[Array, " outliers"]
    critical_ratios: Float[Array, " outliers"] | None
    clipped_fraction: Float[Array, ""]
    clip_effect: Float[Array, ""]
    status: Status
    _errors: dict[str, Array] | None = eqx.field(default=None, repr=False)

    @staticmethod
    def _upgrade_stored(fields: dict[str, Any]) -> dict[str, Any]:
        """Files of version 0.1 hold each error as a field of its own."""
        if "_errors" in fields:
            return fields
        errors = {name: fields.pop(f"{name}_error", None) for name in ("edges", *_PARTS)}
        return fields | {"_errors": None if errors["edges"] is None else errors}

    def estimate(self, name: str) -> Estimate:
        """The field `name`, such as "locations", with its error: NaN if none was asked for."""
        check_choice("name", name, ("edges", *_PARTS))
        mean = np.asarray(getattr(self, name))
        if self._errors is None:
            return Estimate(mean, np.full_like(mean, np.nan))
        return Estimate(mean, np.asarray(self._errors[name]))

    @property
    def evidence(self) -> dict[str, Evidence]:
        """The level of each field. The theorem on the bulk needs bounded blocks."""
        bulk = Evidence.THEOREM if np.isfinite(self.edges).all() else Evidence.CONJECTURE
        outliers = dict.fromkeys((*_PARTS, "critical_ratios"), Evidence.CONJECTURE)
        return {"bulk": bulk, "edges": bulk, **outliers}


def predict(
    student: ThreeLayer,
    teacher: Teacher | ThreeLayer | HermiteTable,
    ratio: float,
    *,
    clip: float | None,
    **options: Any,
) -> Prediction:
    """The Hessian spectrum of `student` on `ratio * d` fresh samples labelled by `teacher`.

    The signal sector is complete: the teacher columns of `W`, the directions that `W` has outside
    the teacher subspace, and `b, A, c, a0, alpha, beta`.

    Args:
        student: Of any input dimension; only its overlap and Gram matrices count.
        teacher: Anything that `hf.Teacher` accepts.
        ratio: `n/d`.
        clip: The clip level of the blocks, or `None` for raw ones. Polynomial links need a level.
        **options: Those of `predict_from_loss`, from `samples` on.
    """
    check_finite("student", student)
    view = loss_view(student, teacher)
    state: dict[str, Any] = {"overlap": view.overlap, "gram": view.gram}
    return predict_from_loss(view.loss, view.head, **state, ratio=ratio, clip=clip, **options)


@one_trace()
def predict_from_loss(
    loss: Loss,
    head: PyTree,
    *,
    overlap: Float[ArrayLike, "m k"],
    gram: Float[ArrayLike, "m m"],
    ratio: float,
    clip: float | None,
    samples: int = 16384,
    key: PRNGKeyArray | None = None,
    errors: bool = True,
    critical_ratios: bool = False,
    connected: bool = True,
) -> Prediction:
    """`predict` for any `loss(head, h, z)` with `h = W x` and `z = W* x`. It runs on the host.

    Args:
        loss: The loss on one sample.
        head: The finite parameters, or `None`.
        overlap: `M = W W*^T`, `(m, k)`, for orthonormal `W*`.
        gram: `Q = W W^T`.
        ratio: `n/d`.
        clip: As in `hessian_blocks`.
        samples: Sobol nodes for the Gaussian means, rounded up to a power of two.
        key: Scrambles the nodes. Without one the scrambling is fixed.
        errors: Solve again on each quarter of the nodes for standard errors, at twice the cost.
        critical_ratios: Also find the ratio at which each outlier detaches.
        connected: As in `BlockWishart.bands`.
    """
    if check_count("samples", samples, 64) > MAX_SAMPLES:
        raise ValueError(f"samples can be at most {MAX_SAMPLES}, but it is {samples}.")
    overlap = np.asarray(as_working_float("overlap", overlap, 2))
    if not overlap.size:
        raise ValueError(f"overlap must be (m, k) and not empty, but it is {overlap.shape}.")
    factor = np.hstack([overlap, outside_factor(overlap, as_working_float("gram", gram, 2))])
    nodes, weights = gaussian_nodes(factor.shape[1], samples, key)
    nodes, (width, k) = nodes.astype(overlap.dtype), overlap.shape
    h, z, other = nodes @ factor.T, nodes[:, :k], nodes[:, k:]
    check_indices(loss, head, h[0], z[0], name=f"The loss, whose h has {width} entries and z {k},")

    def solve(
        rows: np.ndarray | slice, found: Blocks, critical: bool
    ) -> tuple[np.ndarray, Outliers]:
        bulk = BlockWishart(found.blocks, ratio, weights[rows])
        outliers = bulk.outliers(
            z[rows],
            other=other[rows],
            mixed=found.mixed,
            head_hessian=found.head_hessian,
            critical_ratios=critical,
            connected=connected,
        )
        return np.array(bulk.edges()), outliers

    def solve_again(rows: np.ndarray) -> tuple[np.ndarray, Outliers]:
        part = hessian_blocks(loss, head, h[rows], z[rows], clip=clip, weights=weights[rows])
        return solve(rows, part, critical=False)

    found = hessian_blocks(loss, head, h, z, clip=clip, weights=weights)
    found.status.raise_if_failed("Differentiating the loss")
    fields = {name: getattr(found, name) for name in ("label", "clipped_fraction", "clip_effect")}
    if clip is None and unbounded_sides(WithHead(loss, head), h, z, k).any():
        edges = np.full(2, np.nan, h.dtype)
        fields |= dict.fromkeys(_PARTS, jnp.zeros(0, h.dtype))
        fields |= {"critical_ratios": None, "status": Status.of("unreliable")}
    else:
        edges, outliers = solve(slice(None), found, critical_ratios)
        fields |= {name: getattr(outliers, name) for name in (*_PARTS, "critical_ratios", "status")}
        if errors:
            again = [solve_again(rows) for rows in np.arange(len(nodes)).reshape(4, -1)]
            fields["_errors"] = _standard_errors(edges, outliers, again)
    bulk = BlockWishart(found.blocks, ratio, weights)
    return Prediction(bulk=bulk, edges=jnp.asarray(edges), **fields)


def gaussian_nodes(
    dimension: int, samples: int, key: PRNGKeyArray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Scrambled Sobol nodes and weights for a standard Gaussian.

    They are drawn from a wider Gaussian and weighted back, because the tails carry both the edges
    and the high moments in the Hessian of the finite parameters.
    """
    seed = 0 if key is None else int(jax.random.bits(key, dtype=jnp.uint32))
    white = sobol_normals(dimension, 2 ** (samples - 1).bit_length(), seed)
    variance = 1 + 2 / dimension**0.5
    log_weights = (1 - variance) * (white**2).sum(1) / 2
    weights = np.exp(log_weights - log_weights.max())
    return variance**0.5 * white, weights / weights.sum()


def _standard_errors(
    edges: np.ndarray, outliers: Outliers, again: list[tuple[np.ndarray, Outliers]]
) -> dict[str, Array]:
    """The spread over sub-rules. An outlier that one of them lacks sits on that one's edge."""
    locations, tables = np.asarray(outliers.locations), []
    left, right = int((locations < edges[0]).sum()), int((locations > edges[1]).sum())
    for ends, found in again:
        rows = np.stack([getattr(found, name) for name in _PARTS], axis=1)
        # Outside the bulk outliers are matched by rank from the outside, and in a gap by distance.
        on_edge = np.pad(ends[:, None], ((0, 0), (0, len(_PARTS) - 1)))
        below = np.vstack([rows[rows[:, 0] < ends[0]], *[on_edge[:1]] * left])[:left]
        above = np.vstack([*[on_edge[1:]] * right, rows[rows[:, 0] > ends[1]], on_edge[:0]])
        candidates = np.vstack([rows, on_edge])
        inner = locations[left : len(locations) - right, None]
        nearest = candidates[abs(candidates[:, 0] - inner).argmin(1)]
        tables.append(np.vstack([below, nearest, above[len(above) - right :]]))
    errors = dict(zip(_PARTS, Estimate.of(tables).error.T))
    errors["edges"] = Estimate.of([ends for ends, _ in again]).error
    return {name: jnp.asarray(error, edges.dtype) for name, error in errors.items()}
