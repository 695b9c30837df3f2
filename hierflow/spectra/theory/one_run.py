"""The spectrum of an evolution in the limit: the bulk from its equation, outliers by a route."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..._core.checks import check_memory
from ..._core.gaussian import sobol_normals
from ..blocks import SampledBlocks, sampled_blocks, unbounded_sides
from ..measured.first_layer_lanczos import Ritz, check_lanczos_memory, lanczos
from ..routes import Determinant, Lanczos, Route
from ..samples import Run, Samples
from ..spectrum import Flank
from .bulk import MAX_WIDTH
from .determinant import Bordered, Revealed
from .equation import Law
from .one_state import gaussian_nodes
from .sampled_bulk import NODES, End, find_end, sampled_law
from .single_samples import Tail, mean_outermost, tail_of

MAX_ROWS, _USUAL_ROWS = 2000, 600
"""The determinant's rows at most, and the number above which Lanczos is the faster route."""
HISTORY_SHARE = 1 / 8
"""The determinant treats the revealed directions as few. At a third of the dimension its outliers
were 3% of the width too far out, and the error is in proportion."""
_DENSITY_NODES, _TAIL_NODES = 2048, 2**15
_SPIKES = 8
"""Of the task's `n` samples, this many of the largest are treated as spikes over the rest."""


class Options(NamedTuple):
    """What `hessian_spectrum` was asked for. `ratio` is `n/d`."""

    route: Route | None
    ratio: float
    clip: float | None
    max_bytes: float


class Spiked(NamedTuple):
    """One side of one run at the task's own number of samples, where the rarest blocks are missing.

    Attributes:
        flank: That of the samples without those rarer than one in `n`.
        tail: The eigenvalues that single samples make.
        extreme: The mean of the outermost eigenvalue.
    """

    flank: Flank
    tail: Tail
    extreme: float


class Solve:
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
            self._steps = (options.route if isinstance(options.route, Lanczos) else Lanczos()).steps
            check_lanczos_memory(run, self._steps, options.max_bytes)
            self.samples, self._matrix = run.on_matrix(data_key, self._steps)
            self.found = self._blocks(self.samples.without_head())
        else:
            self.samples, self._revealed = known
            self.found = self._blocks(self.samples)
        self._extremes = np.linalg.eigvalsh(self.found.blocks)[:, [0, -1]]
        self.law = self._law(self.found.blocks, self._extremes)

    def unbounded_sides(self) -> np.ndarray:
        """Whether the left and the right side have no edge."""
        if self.options.clip is not None:
            return np.zeros(2, bool)
        fixed = self.samples.without_head()
        h, labels = np.asarray(fixed.h), np.asarray(fixed.labels)
        return unbounded_sides(fixed.loss, h, labels, self.run.scene.task.k)

    def density_law(self) -> Law:
        """A smaller law, which is enough for the density."""
        return self._law(self.found.blocks, self._extremes, _DENSITY_NODES)

    def margin(self, side: int, ratio: float | None = None) -> float:
        """`Bordered.margin`. For fresh samples it can be had at any other `ratio` too."""
        assert isinstance(self._finder, Bordered)
        law = self._law(self.found.blocks, self._extremes, ratio=ratio) if ratio else self.law
        return self._finder.margin(law, find_end(law, side, self.run.weights.size))

    def flank(self, side: int) -> Flank:
        """The edge and the outliers on a side that has an edge.

        If rare blocks set the edge, the task's own `n` samples do not reach it. The outermost
        eigenvalue is then predicted as on a side with no edge.
        """
        flank = self._flank(self.law, find_end(self.law, side, self.run.weights.size), self._finder)
        if flank.roots.values.size:
            return flank
        law, end = self._usual_bulk(side)
        if side * (flank.edge - float(law.scale) * end.edge) < float(law.scale) * end.fluctuation:
            return flank
        extreme = self.spiked(side).extreme
        return flank._replace(extreme=side * min(side * extreme, side * flank.edge))

    def spiked(self, side: int) -> Spiked:
        """The eigenvalues of single samples, and the outliers that stand clear of them."""
        found, law = self._without_largest(side, 1)
        flank = self._flank(law, find_end(law, side, self._own_size), self._make_finder(found))
        samples, blocks, task = self.samples, self.found.blocks, self.run.scene.task
        chances = np.full(len(blocks), 1 / len(blocks))
        if self.run.data is None:  # Wider nodes reach the tails that a larger dimension would show.
            nodes, chances = gaussian_nodes(self.run.fresh_axes(), _TAIL_NODES, self._tail_key)
            samples = self.run.on_nodes(nodes)[0].without_head()
            blocks = self._blocks(samples).blocks
        law, end = self._usual_bulk(side)
        read = np.hstack([samples.h, np.asarray(samples.labels)[:, : task.k]])
        tail = tail_of(law, end, blocks, chances, read)
        floor = np.append(flank.roots.values, float(law.scale) * end.edge)[0]
        extreme = mean_outermost(tail, side, self.options.ratio, task.dimension, floor)
        return Spiked(flank, tail, extreme)

    @property
    def _own_samples(self) -> int:
        """The task's `n`, without the copies."""
        return self.run.scene.samples // self.run.scene.copies

    @property
    def _own_size(self) -> int:
        """The task's `m d`."""
        return self.run.weights.size // self.run.scene.copies

    @functools.cached_property
    def _finder(self) -> Bordered | Ritz:
        return self._make_finder(self.found)

    def _make_finder(self, found: SampledBlocks) -> Bordered | Ritz:
        if self._revealed is not None:
            return Bordered(*found[:3], self._revealed)
        return lanczos(self.samples, self._matrix, found.shrink, self._steps, self._start_key)

    def _flank(self, law: Law, end: End, finder: Bordered | Ritz) -> Flank:
        edge, fluctuation = float(law.scale) * end.edge, float(law.scale) * end.fluctuation
        if isinstance(finder, Bordered):
            return Flank.of(edge, fluctuation, finder.roots(law, end), finder.margin(law, end))
        count = int(np.sum(end.side * (finder.values - edge) > fluctuation))
        roots, converged = finder.outermost(end.side, count)
        self.converged &= converged
        return Flank.of(edge, fluctuation, roots)

    def _usual_bulk(self, side: int) -> tuple[Law, End]:
        """The bulk over which the largest samples are treated as spikes."""
        law = self._without_largest(side, _SPIKES)[1]
        return law, find_end(law, side, self._own_size)

    def _without_largest(self, side: int, among_n: int) -> tuple[SampledBlocks, Law]:
        """The samples with zeros for the outermost blocks, `among_n` in the task's `n`."""
        found, reach = self.found, side * self._extremes[:, int(side > 0)]
        count = min(math.ceil(among_n * len(reach) / self._own_samples), len(reach) // 4)
        largest, kept = np.argsort(-reach)[:count], np.ones((len(reach), 1, 1), reach.dtype)
        kept[largest[reach[largest] > 0]] = 0
        shrink = (
            np.eye(len(self.run.weights), dtype=kept.dtype)
            if found.shrink is None
            else found.shrink
        )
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
        return sampled_law(blocks, extremes, ratio or self.options.ratio, self.run.unequal, nodes)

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
        count = run.scene.samples if run.data else (route or Determinant()).nodes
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
