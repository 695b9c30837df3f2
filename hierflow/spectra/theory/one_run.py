"""The spectrum of an evolution in the limit: the bulk from its equation, outliers by a route."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..._core.checks import check_memory
from ..._core.gaussian import sobol_normals
from ..blocks import SampledBlocks, sampled_blocks, unbounded_sides
from ..measured.first_layer_lanczos import LanczosSearch, Ritz, lanczos_bytes
from ..routes import Determinant, Lanczos, Options
from ..samples import Run, Samples
from ..spectrum import SIDES, Eigenvalues, SpectrumEnd
from .bulk import MAX_WIDTH
from .determinant import OutlierEquation, Revealed
from .equation import Law
from .one_state import gaussian_nodes
from .outlier_search import Stretch, find_roots, solve_near
from .sampled_bulk import NODES, BulkEdge, find_edge, inner_stretches, sampled_law, stands_clear
from .single_samples import Tail, mean_outermost, tail_of

MAX_ROWS, _USUAL_ROWS = 2000, 600
"""The determinant's rows at most, and the number above which Lanczos is the faster route."""
HISTORY_SHARE = 1 / 8
"""The determinant treats the revealed directions as few. At a third of the dimension its outliers
were 3% of the width too far out, and the error is in proportion."""
_DENSITY_NODES, _TAIL_NODES = 2048, 2**15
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

    def __init__(self, run: Run, options: Options, key: PRNGKeyArray) -> None:
        if len(run.weights) > MAX_WIDTH:
            raise ValueError(
                f"The bulk equation takes at most {MAX_WIDTH} rows in the first layer, as it "
                f"costs m^4, but there are {len(run.weights)}. Measure with hf.Simulate instead."
            )
        self.run, self.options, self.converged = run, options, True
        data_key, self._start_key, self._tail_key = jax.random.split(key, 3)
        known = self._for_determinant(data_key)
        self.route = "lanczos" if known is None else "determinant"
        self._revealed = None
        if known is None:
            self._steps = options.lanczos_steps
            remedy = "use fewer copies, samples, training steps or Lanczos steps"
            check_memory(lanczos_bytes(run, self._steps), options.max_bytes, remedy)
            self.samples, self._matrix = run.on_matrix(data_key, self._steps)
            self.found = self._blocks(self.samples.without_signal())
        else:
            self.samples, self._revealed = known
            self.found = self._blocks(self.samples)
        self._extremes = np.linalg.eigvalsh(self.found.blocks)[:, [0, -1]]
        self.law = self._law(self.found.blocks, self._extremes)

    def sides_without_edge(self) -> list[str]:
        """Those of "left" and "right" on which the blocks are unbounded."""
        if self.options.clip is not None:
            return []
        fixed = self.samples.without_signal()
        h, labels = np.asarray(fixed.h), np.asarray(fixed.labels)
        unbounded = unbounded_sides(fixed.loss, h, labels, self.run.problem.task.data.k)
        return list(itertools.compress(SIDES, unbounded))

    @functools.cached_property
    def density_law(self) -> Law:
        """A smaller law, which is enough for the density and to look for gaps."""
        return self._law(self.found.blocks, self._extremes, _DENSITY_NODES)

    def margin(self, side: int, ratio: float | None = None) -> float:
        """`OutlierEquation.margin`. For fresh samples it can be had at any other `ratio` too."""
        assert isinstance(self._finder, OutlierEquation)
        law = self._law(self.found.blocks, self._extremes, ratio=ratio) if ratio else self.law
        return self._finder.margin(law, find_edge(law, side, self.run.weights.size))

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
        found = []
        try:
            for stretch in inner_stretches(self.law, self.density_law):
                found += self._in_stretch(stretch)
        except RuntimeError:  # The two ends of the spectrum are still worth having.
            self.converged = False
        return Eigenvalues(*np.reshape(found, (len(found), 2)).T)

    def with_spikes(self, side: int) -> EndWithSpikes:
        """The eigenvalues of single samples, and the outliers that stand clear of them."""
        found, law = self._without_largest(side, 1)
        usual = self._end(law, find_edge(law, side, self._own_size), self._make_finder(found))
        samples, blocks, task = self.samples, self.found.blocks, self.run.problem.task
        chances = np.full(len(blocks), 1 / len(blocks))
        if self.run.data is None:  # Wider nodes reach the tails that a larger dimension would show.
            nodes, chances = gaussian_nodes(self.run.fresh_axes(), _TAIL_NODES, self._tail_key)
            samples = self.run.on_nodes(nodes)[0].without_signal()
            blocks = self._blocks(samples).blocks
        law, end = self._usual_bulk(side)
        read = np.hstack([samples.h, np.asarray(samples.labels)[:, : task.data.k]])
        tail = tail_of(law, end, blocks, chances, read, self._own_samples)
        floor = np.append(usual.outliers.values, float(law.scale) * end.edge)[0]
        extreme = mean_outermost(tail, side, self.run.ratio, task.dimension, floor)
        return EndWithSpikes(usual, tail, extreme)

    @property
    def _own_samples(self) -> int:
        """The task's `n`, without the copies."""
        return self.run.problem.samples // self.run.problem.copies

    @property
    def _own_size(self) -> int:
        """The task's `m d`."""
        return self.run.weights.size // self.run.problem.copies

    @functools.cached_property
    def _finder(self) -> OutlierEquation | LanczosSearch:
        return self._make_finder(self.found)

    def _make_finder(self, found: SampledBlocks) -> OutlierEquation | LanczosSearch:
        if self._revealed is not None:
            return OutlierEquation(*found[:3], self._revealed)
        hessian = self.run, self.samples, self._matrix, found.shrink
        return LanczosSearch(*hessian, self._steps, self._start_key, self.options.max_bytes)

    def _end(self, law: Law, end: BulkEdge, finder: OutlierEquation | LanczosSearch) -> SpectrumEnd:
        scale = float(law.scale)
        edge, fluctuation, margin = scale * end.edge, scale * end.fluctuation, np.nan
        if isinstance(finder, OutlierEquation):
            outliers, margin = finder.outliers(law, end), finder.margin(law, end)
        else:

            def beyond_edge(ritz: Ritz) -> np.ndarray:
                clearances = end.side * (ritz.values - edge)
                return np.where(clearances > fluctuation, clearances, 0)

            found = self._by_lanczos(finder, beyond_edge)
            outliers = Eigenvalues(*(part[:: -end.side] for part in found))
        extreme = np.append(outliers.values, edge)[0]
        # An edge closer to zero than the floor is not told from zero.
        rounding = scale * float(law.floor if end.edge == 0 else law.tolerance(end.edge))
        return SpectrumEnd(edge, fluctuation, outliers, extreme, margin, rounding, rounding)

    def _in_stretch(self, stretch: Stretch) -> list[tuple[float, float]]:
        """The value and the alignment of each outlier in one gap."""
        law, finder, size = self.law, self._finder, self.run.weights.size
        scale = float(law.scale)
        if isinstance(finder, OutlierEquation):
            roots = find_roots(law, functools.partial(finder.probe, law), stretch)
            roots = [root for root in roots if stands_clear(law, stretch, root.point, size)]
            self.converged &= all(root.converged for root in roots)
            return [(scale * r.x, finder.alignment(law, r.point, r.vector)) for r in roots]
        assert stretch.left is not None and stretch.right is not None
        low, high, inside = stretch.left.edge, stretch.right.edge, stretch.left.point

        def inside_gap(ritz: Ritz) -> np.ndarray:
            # A Ritz value can pass through an empty gap, but then its residual reaches a band.
            clearances = np.minimum(ritz.values - scale * low, scale * high - ritz.values)
            is_outlier = ritz.residuals < clearances
            for index in np.flatnonzero(is_outlier):
                point = solve_near(law, ritz.values[index] / scale, inside.inverse, inside)
                is_outlier[index] = stands_clear(law, stretch, point, size)
            return np.where(is_outlier, clearances, 0)

        return list(zip(*self._by_lanczos(finder, inside_gap)))

    def _by_lanczos(
        self, search: LanczosSearch, clearances_of: Callable[[Ritz], np.ndarray]
    ) -> Eigenvalues:
        """The Ritz pairs that have a clearance from the bulk, ascending, once they converge."""
        while True:
            clearances = clearances_of(search.ritz)
            positions = np.flatnonzero(clearances)
            if search.find_copies(positions):
                continue
            converged = search.ritz.resolves(positions, clearances[positions])
            if converged or not search.refine():
                self.converged &= converged
                return search.ritz.at(positions)

    def _usual_bulk(self, side: int) -> tuple[Law, BulkEdge]:
        """The bulk over which the largest samples are treated as spikes."""
        law = self._without_largest(side, _SPIKES)[1]
        return law, find_edge(law, side, self._own_size)

    def _without_largest(self, side: int, among_n: int) -> tuple[SampledBlocks, Law]:
        """The samples with zeros for the outermost blocks, `among_n` in the task's `n`."""
        found, reach = self.found, side * self._extremes[:, int(side > 0)]
        count = min(math.ceil(among_n * len(reach) / self._own_samples), len(reach) // 4)
        largest, kept = np.argsort(-reach)[:count], np.ones((len(reach), 1, 1), reach.dtype)
        kept[largest[reach[largest] > 0]] = 0
        shrink = np.eye(len(self.run.weights), dtype=kept.dtype)
        shrink = shrink if found.shrink is None else found.shrink
        found = found._replace(
            blocks=kept * found.blocks, mixed=kept * found.mixed, shrink=kept * shrink
        )
        return found, self._law(found.blocks, kept[:, 0] * self._extremes)

    def _blocks(self, samples: Samples) -> SampledBlocks:
        """The derivatives, for inputs whose variances have mean one."""
        found = sampled_blocks(
            samples.loss, samples.head, samples.h, samples.labels, self.options.clip
        )
        if not all(np.isfinite(part).all() for part in found[:3]):
            raise RuntimeError("The second derivatives of the loss are not finite on some sample.")
        variance = float(self.run.variances.mean())
        return found._replace(blocks=variance * found.blocks, mixed=variance**0.5 * found.mixed)

    def _law(
        self,
        blocks: np.ndarray,
        extremes: np.ndarray,
        nodes: int = NODES,
        ratio: float | None = None,
    ) -> Law:
        return sampled_law(blocks, extremes, ratio or self.run.ratio, self.run.unequal, nodes)

    def _for_determinant(self, key: PRNGKeyArray) -> tuple[Samples, Revealed] | None:
        """The samples and what is known of their inputs, or `None` if Lanczos is to be used."""
        run, route = self.run, self.options.route
        if isinstance(route, Lanczos):
            return None
        obstacle = self._obstacle(_USUAL_ROWS if route is None else MAX_ROWS)
        if obstacle and route is None:
            return None
        if obstacle:
            raise ValueError(f"The determinant cannot be used: {obstacle}.")
        count = run.problem.samples if run.data else (route or Determinant()).nodes
        numbers = 4 * count * (run.directions() + len(run.weights) * len(run.flat_head))
        remedy = "use fewer copies or nodes, or route=hf.spectra.Lanczos()"
        check_memory(numbers * run.weights.itemsize, self.options.max_bytes, remedy)
        if run.data is not None:
            return run.history(key)
        seed = int(jax.random.bits(key, dtype=np.uint32))
        return run.on_nodes(sobol_normals(run.fresh_axes(), count, seed))

    def _obstacle(self, most_rows: int) -> str | None:
        run, variances = self.run, self.run.variances
        if not run.has_history():
            return "this history is so long that the data matrix was drawn whole. Use Lanczos"
        rows = len(run.weights) * run.directions() + len(run.flat_head)
        if rows > most_rows:
            return f"it would have up to {rows} rows, and takes at most {most_rows}. Use Lanczos"
        dimension = variances.sum() ** 2 / np.sum(variances**2)
        if run.data is not None and run.directions() > HISTORY_SHARE * dimension:
            return (
                f"training revealed up to {run.directions()} directions, over an eighth of the "
                f"effective dimension {dimension:.0f} of all copies. Use more copies, or Lanczos"
            )
        return None
