"""The spectrum of an evolution in the limit: the bulk from its equation, outliers by a route."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from ..._core.checks import check_memory
from ..._core.gaussian import sobol_normals
from ..._core.results import Status
from ..blocks import SampledBlocks, unbounded_sides
from ..measured.first_layer_lanczos import LanczosSearch
from ..request import Determinant, Request
from ..samples import Run, Samples
from ..spectrum import SIDES, Eigenvalues, RunSpectrum, SpectrumEnd, by_rank, over_runs
from .bulk import MAX_WIDTH
from .determinant import OutlierEquation, Revealed
from .equation import Law
from .gaps import Gap
from .one_state import gaussian_nodes
from .outlier_search import ROUGH, find_roots
from .real_axis import Stop
from .sampled_bulk import BulkEdge, find_edge, inner_gaps, point_outside, sampled_law, stands_clear
from .single_samples import Spikes, Tail, mean_outermost, tail_of

Finder = OutlierEquation | LanczosSearch

MAX_ROWS, _USUAL_ROWS = 2000, 600
"""The determinant's rows at most, and the number above which Lanczos is the faster route."""
HISTORY_SHARE = 1 / 8
"""The determinant treats the revealed directions as few. At a third of the dimension its outliers
were 3% of the width too far out, and the error is in proportion."""
_LAW_NODES, _DENSITY_NODES, _TAIL_NODES = 8192, 2048, 2**15
_ALIGNED = 0.05
_SPIKES = 8
"""Of the task's `n` samples, this many of the largest are treated as spikes over the rest."""


class EndWithSpikes(NamedTuple):
    """One side of one run at the task's own number of samples, where the rarest blocks are missing.

    Attributes:
        usual: That of the samples without those rarer than one in `n`.
        tail: The eigenvalues that single samples make.
        extreme: The mean of the outermost eigenvalue.
    """

    usual: SpectrumEnd
    tail: Tail
    extreme: float


class RunPrediction:
    """The predicted spectrum of one run. The sides are solved when they are asked for."""

    def __init__(self, run: Run, request: Request, key: PRNGKeyArray) -> None:
        if len(run.weights) > MAX_WIDTH:
            raise ValueError(
                f"The bulk equation takes at most {MAX_WIDTH} rows in the first layer, as it "
                f"costs m^4, but there are {len(run.weights)}. Measure with hf.Simulate instead."
            )
        self.run, self.request, self.converged = run, request, True
        data_key, self._start_key, self._tail_key = jax.random.split(key, 3)
        self._revealed: Revealed | None = None
        if self._takes_determinant():
            self.samples, self._revealed = self._for_determinant(data_key)
            self.route, self.found = "determinant", self._blocks(self.samples)
        else:
            self.samples, self._inputs = run.on_inputs(data_key)
            self.route, self.found = "lanczos", self._blocks(self.samples.without_signal())
        self._extremes = np.linalg.eigvalsh(self.found.blocks)[:, [0, -1]]
        self._own_size = run.weights.size // run.copies  # The task's `m d`.
        self._usual_bulks: dict[int, tuple[Law, BulkEdge]] = {}
        self.law = self._law()

    def sides_without_edge(self) -> list[str]:
        """Those of "left" and "right" on which the blocks are unbounded."""
        if self.request.clip is not None:
            return []
        fixed = self.samples.without_signal()
        unbounded = unbounded_sides(fixed.loss, fixed.h, fixed.labels, self.run.k)
        return list(itertools.compress(SIDES, unbounded))

    @functools.cached_property
    def density_law(self) -> Law:
        """A smaller law, which is enough for the density and to look for gaps."""
        return self._law(nodes=_DENSITY_NODES)

    def margin(self, side: int, ratio: float | None = None) -> float:
        """`OutlierEquation.margin`. For fresh samples it can be had at any other `ratio` too."""
        assert isinstance(self._finder, OutlierEquation)
        law = self._law(ratio=ratio) if ratio else self.law
        end = find_edge(law, side, self.run.weights.size)
        return self._finder.margin(law, end.nearest, end.edge, side)

    def end(self, side: int) -> SpectrumEnd:
        """The edge and the outliers on a side that has an edge.

        If rare blocks set the edge, the task's own `n` samples do not reach it. The outermost
        eigenvalue is then predicted as on a side with no edge.
        """
        found = self._end(self.law, find_edge(self.law, side, self.run.weights.size), self._finder)
        if found.outliers.values.size:
            return found
        law, usual = self._usual_bulk(side)
        if side * (found.edge / float(law.scale) - usual.edge) < usual.fluctuation:
            return found
        extreme = self.with_spikes(side).extreme
        return found._replace(extreme=side * min(side * extreme, side * found.edge))

    def is_near_edge(self, side: int, end: SpectrumEnd) -> bool:
        """Whether an aligned outlier is within the edge's shift at the task's own size.

        An outlier's alignment falls steeply to zero as it nears the edge. The task's `n` samples
        lack the rarest blocks, so their edge lies further in, and it fluctuates. The limit then
        says little about the alignment of such an outlier, though its position still holds.
        """
        aligned = end.outliers.values[end.outliers.alignments > _ALIGNED]
        if not aligned.size:
            return False
        law, usual = self._usual_bulk(side)
        shift = abs(end.edge - float(law.scale) * usual.edge) + float(law.scale) * usual.fluctuation
        return bool(np.min(side * (aligned - end.edge)) < shift)

    def in_gaps(self) -> Eigenvalues:
        """The outliers between two bands, or between a band and an atom, ascending."""
        found, size = [], self.run.weights.size
        try:
            for gap in inner_gaps(self.law, self.density_law):
                is_clear = functools.partial(stands_clear, self.law, gap, size=size)
                found += self._outliers(self.law, gap, self._finder, is_clear)
        except RuntimeError:  # The two ends of the spectrum are still worth having.
            self.converged = False
        return Eigenvalues.of(found)

    def with_spikes(self, side: int) -> EndWithSpikes:
        """The eigenvalues of single samples, and the outliers that stand clear of them."""
        kept = self._without_largest(side, 1)
        law = self._law(kept)
        usual = self._end(law, find_edge(law, side, self._own_size), self._make_finder(kept))
        samples, blocks, task = self.samples, self.found.blocks, self.run.task
        chances = np.full(len(blocks), 1 / len(blocks))
        if self.run.inputs is None:  # Wider nodes reach the tails that a larger dimension shows.
            nodes, chances = gaussian_nodes(self.run.fresh_axes(), _TAIL_NODES, self._tail_key)
            samples = self.run.on_nodes(nodes).without_signal()
            blocks = self._blocks(samples).blocks
        law, end = self._usual_bulk(side)
        read = np.hstack([samples.h, samples.labels[:, : self.run.k]])
        tail = tail_of(law, end, blocks, chances, read, self.run.task.data.samples)
        floor = np.append(usual.outliers.values, float(law.scale) * end.edge)[0]
        extreme = mean_outermost(tail, side, self.run.ratio, task.dimension, floor)
        return EndWithSpikes(usual, tail, extreme)

    @functools.cached_property
    def _finder(self) -> Finder:
        return self._make_finder()

    def _make_finder(self, kept: np.ndarray | None = None) -> Finder:
        """For all samples, or with zero blocks for those that are not `kept`."""
        blocks, mixed, head_hessian, shrink, _ = self.found
        if kept is not None:
            shrink = np.eye(blocks.shape[1], dtype=blocks.dtype) if shrink is None else shrink
            blocks, mixed, shrink = kept * blocks, kept * mixed, kept * shrink
        if self._revealed is not None:
            return OutlierEquation(blocks, mixed, head_hessian, self._revealed)
        samples = self.samples._replace(shrink=shrink)
        return LanczosSearch(self.run, samples, self._inputs, self.request, self._start_key)

    def _end(self, law: Law, end: BulkEdge, finder: Finder) -> SpectrumEnd:
        scale = float(law.scale)
        edge, fluctuation, margin = scale * end.edge, scale * end.fluctuation, np.nan
        if isinstance(finder, OutlierEquation):
            margin = finder.margin(law, end.nearest, end.edge, end.side)
        # A root within the edge's own fluctuation is no outlier, so the search begins beyond it.
        start = Stop._make([point_outside(law, end, end.fluctuation), end.edge, True])
        ascending = self._outliers(law, {-end.side: start}, finder)
        outliers = Eigenvalues.of(ascending[:: -end.side])
        extreme = np.append(outliers.values, edge)[0]
        # An edge closer to zero than the floor is not told from zero.
        rounding = scale * float(law.floor if end.edge == 0 else law.tolerance(end.edge))
        return SpectrumEnd(extreme, edge, fluctuation, outliers, margin, rounding, rounding)

    def _outliers(
        self, law: Law, gap: Gap, finder: Finder, is_clear: Callable[[float], bool] = lambda _: True
    ) -> list[tuple[float, float]]:
        """The value and the alignment of each outlier in a gap, ascending."""
        scale = float(law.scale)
        if isinstance(finder, OutlierEquation):
            roots = [root for root in find_roots(law, finder, gap, ROUGH) if is_clear(root.x)]
            self.converged &= all(root.converged for root in roots)
            return [(scale * root.x, finder.alignment(root.vector)) for root in roots]
        ends = gap.items()
        while True:
            ritz, x = finder.ritz, finder.ritz.values / scale
            inside = np.all([side * (stop.point.x - x) > 0 for side, stop in ends], axis=0)
            clearances = scale * np.min([side * (stop.edge - x) for side, stop in ends], axis=0)
            # A Ritz value can pass between two bands, but then its residual reaches one of them.
            inside &= (ritz.residuals < clearances) | (len(ends) == 1)
            positions = np.array([i for i in np.flatnonzero(inside) if is_clear(x[i])], int)
            if finder.find_copies(positions):
                continue
            converged = ritz.resolves(positions, clearances[positions])
            if converged or not finder.refine():
                self.converged &= converged
                return list(zip(*ritz.at(positions)))

    def _usual_bulk(self, side: int) -> tuple[Law, BulkEdge]:
        """The bulk over which the largest samples are treated as spikes."""
        if side not in self._usual_bulks:
            law = self._law(self._without_largest(side, _SPIKES))
            self._usual_bulks[side] = law, find_edge(law, side, self._own_size)
        return self._usual_bulks[side]

    def _without_largest(self, side: int, among_n: int) -> Bool[np.ndarray, "samples 1 1"]:
        """Which samples are kept without the outermost blocks, `among_n` in the task's `n`."""
        reach = side * self._extremes[:, int(side > 0)]
        count = min(math.ceil(among_n * len(reach) / self.run.task.data.samples), len(reach) // 4)
        largest, kept = np.argsort(-reach)[:count], np.ones((len(reach), 1, 1), bool)
        kept[largest[reach[largest] > 0]] = False
        return kept

    def _blocks(self, samples: Samples) -> SampledBlocks:
        """The derivatives, for inputs whose variances have mean one."""
        found = samples.blocks(self.request.clip)
        if not all(np.isfinite(part).all() for part in found[:3]):
            raise RuntimeError("The second derivatives of the loss are not finite on some sample.")
        variance = float(self.run.variances.mean())
        return found._replace(blocks=variance * found.blocks, mixed=variance**0.5 * found.mixed)

    def _law(
        self, kept: np.ndarray | None = None, nodes: int = _LAW_NODES, ratio: float | None = None
    ) -> Law:
        blocks, extremes = self.found.blocks, self._extremes
        if kept is not None:
            blocks, extremes = kept * blocks, kept[:, 0] * extremes
        return sampled_law(blocks, extremes, ratio or self.run.ratio, self.run.unequal, nodes)

    def _takes_determinant(self) -> bool:
        route = self.request.route
        if route is None:
            return not _obstacle(self.run, _USUAL_ROWS)
        if isinstance(route, Determinant) and (obstacle := _obstacle(self.run, MAX_ROWS)):
            raise ValueError(f"The determinant cannot be used: {obstacle}.")
        return isinstance(route, Determinant)

    def _for_determinant(self, key: PRNGKeyArray) -> tuple[Samples, Revealed]:
        """The samples, and what is known of their inputs."""
        run, nodes = self.run, getattr(self.request.route, "nodes", Determinant().nodes)
        count = nodes if run.inputs is None else run.count
        numbers = 4 * count * (run.directions() + len(run.weights) * len(run.flat_head))
        remedy = "use fewer copies or nodes, or route=hf.spectra.Lanczos()"
        check_memory(numbers * run.weights.itemsize, self.request.max_bytes, remedy)
        if run.inputs is not None:
            return run.history(key)
        seed = int(jax.random.bits(key, dtype=np.uint32))
        return run.fresh(sobol_normals(run.fresh_axes(), count, seed))


def _obstacle(run: Run, most_rows: int) -> str | None:
    """Why the determinant cannot be used, if it cannot."""
    if not run.has_history():
        return "this history is so long that the data matrix was drawn whole. Use Lanczos"
    rows = len(run.weights) * run.directions() + len(run.flat_head)
    if rows > most_rows:
        return f"it would have up to {rows} rows, and takes at most {most_rows}. Use Lanczos"
    dimension = run.variances.sum() ** 2 / np.sum(run.variances**2)
    if run.inputs is not None and run.directions() > HISTORY_SHARE * dimension:
        return (
            f"training revealed up to {run.directions()} directions, over an eighth of the "
            f"effective dimension {dimension:.0f} of all copies. Use more copies, or Lanczos"
        )
    return None


def predict_runs(request: Request, step: int) -> dict[str, Any]:
    """The fields of a `Spectrum`."""
    spectra: list[RunSpectrum] = []
    laws, near_edge = [], []
    without_edge: dict[str, list[EndWithSpikes]] = {}
    for run, key in request.runs(step):
        prediction = RunPrediction(run, request, key)
        if not spectra:
            without_edge = {name: [] for name in prediction.sides_without_edge()}
        ends = []
        near_edge.append(False)
        for name, side in SIDES.items():
            if name in without_edge:
                without_edge[name].append(spiked := prediction.with_spikes(side))
                ends.append(SpectrumEnd(spiked.extreme, edge=side * np.inf))
            else:
                ends.append(prediction.end(side))
                near_edge[-1] |= prediction.is_near_edge(side, ends[-1])
        left, right = ends
        in_gaps, leading = prediction.in_gaps(), _leading(right, request.leading)
        fraction = prediction.found.clipped_fraction
        spectra.append(RunSpectrum(left, right, leading, in_gaps, fraction, prediction.converged))
        laws.append(prediction.density_law)
    spikes = {name: _spikes(ends, SIDES[name], run) for name, ends in without_edge.items()}
    fields = over_runs(spectra)
    status = fields["status"].then(Status.of("near_edge", where=np.mean(near_edge) >= 0.5))
    return fields | {"spikes": spikes, "route": prediction.route, "_bulk": laws, "status": status}


def _leading(right: SpectrumEnd, count: int) -> np.ndarray:
    """The outliers, and then the edge. Where single samples set the end, only one is known."""
    known = np.append(right.outliers.values, np.full(count, right.edge))[:count]
    return known if known[0] == right.extreme else np.append(right.extreme, known[1:] * np.nan)


def _spikes(ends: list[EndWithSpikes], side: int, run: Run) -> Spikes:
    """A side with no edge, from all runs."""
    outliers, alignments = by_rank([end.usual for end in ends])
    tail = Tail(*map(np.concatenate, zip(*(end.tail for end in ends))))
    tail = tail._replace(chances=tail.chances / len(ends))
    return Spikes(side, run.ratio, run.task.dimension, outliers, alignments, tail, Status.of())
