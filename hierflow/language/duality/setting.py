"""The two sets of examples of a duality test, and how they become a probe and a weight step."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from ... import control, optim
from ..._core.checks import check_choice, check_count
from ..._core.patterns import Selection
from ...control.duality.probe import check_kind
from ...control.duality.solvers import AnySolver, Solver, checked_solver
from ...control.gates.weights import Blocks
from ..gating.losses import completion_loss
from ..network.model import LanguageModel
from ..text.batches import Batch, Packing, Usage
from ..text.examples import Example, Examples, as_examples
from ..text.splits import Progress, counted, distinct, per_example, shuffled, split_examples, unseen
from .observables import LogitObservable

Optimizer: TypeAlias = str | optax.GradientTransformation

_MUON_MOMENTUM = 0.95
_MOST_WARM_UP = 10_000
# Tangents are evaluated side by side while they hold no more tokens' activations than this.
_TANGENT_TOKENS = 4096


@functools.cache  # One object for each name, so that its compiled update is used again.
def weight_optimizer(name: str, *, momentum: bool = False) -> optax.GradientTransformation | None:
    """The weight step that `"sgd"`, `"adam"` or `"muon"` names, at a rate of one.

    `"sgd"` gives `None`, which is plain descent to `hf.control`. `"muon"` takes the unit-RMS polar
    factor in each block's matrices, and Adam's step in the embeddings, the head and the vectors.
    With `momentum`, Muon has its usual Nesterov momentum of 0.95.
    """
    check_choice("optimizer", name, ("sgd", "adam", "muon"))
    if name != "muon":
        return None if name == "sgd" else optax.adam(1.0)

    def labels(model: PyTree) -> PyTree:
        blocks = jax.tree_util.GetAttrKey("blocks")
        return jax.tree.map_with_path(lambda at, _: "blocks" if blocks in at else "tables", model)

    return optim.muon(
        1.0,
        momentum=_MUON_MOMENTUM if momentum else None,
        nesterov=momentum,
        labels=labels,
        exclude=["tables"],
        vector_optimizer=optax.adam(1.0),
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Support:
    """The examples that a weight step learns from, and that step.

    `eta`, `etas`, `field`, `parameters`, `blocks` and `optimizer_state` are those of
    `hf.control.WeightStep`.

    Attributes:
        examples: As in `pack`. Saliency is taken on them too.
        optimizer: A name for `weight_optimizer`, or an Optax optimizer at a rate of one.
        size: The most examples to use, drawn at random; `None` for all.
        warm_up: The optimizer's state first sees the gradients of this many rows, at the frozen
            weights. `"muon"` then has momentum.
    """

    examples: Examples = dataclasses.field(repr=False)
    optimizer: Optimizer = "sgd"
    _: dataclasses.KW_ONLY
    size: int | None = 64
    warm_up: int = 0
    eta: float = 1e-5
    etas: Sequence[float] | None = None
    field: str = "exact"
    parameters: Selection = None
    blocks: Blocks = None
    optimizer_state: PyTree = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.size is not None:
            check_count("support_size", self.size)
        if check_count("warm_up", self.warm_up, 0) > _MOST_WARM_UP:
            raise ValueError(f"warm_up is {self.warm_up:,}, but at most {_MOST_WARM_UP:,}.")
        self._cold_step()  # A `WeightStep` checks its own fields.

    def step(self, model: LanguageModel, batch: Batch, progress: Progress) -> control.WeightStep:
        """The step on the mean gradient of the batch's rows, after any warm-up on them."""
        step = self._cold_step()
        if self.warm_up:
            rows = counted(itertools.cycle(batch), self.warm_up, "Warming up", progress)
            step = step.warmed_up(model, rows)
        rows = counted(iter(batch), len(batch), "Taking the weight step", progress)
        return dataclasses.replace(step, support=rows)

    def _cold_step(self) -> control.WeightStep:
        rule: Optimizer | None = self.optimizer
        if isinstance(rule, str):
            rule = weight_optimizer(rule, momentum=self.warm_up > 0)
        shared = ("eta", "etas", "field", "parameters", "blocks", "optimizer_state")
        options = {name: getattr(self, name) for name in shared}
        return control.WeightStep(completion_loss, None, rule, weight=Batch.count, **options)


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """The examples that are observed, and what is observed of them.

    `metric` and `mesh` are those of `hf.control.Probe`.

    Attributes:
        examples: As in `pack`; by default they are split off the support at random, up to half.
            Those that are also in the support are left out.
        observable: Which logits.
        size: How many examples to use. By default a diagnosis takes the fewest that give
            `D >= 8 k`, up to 32.
        chunk_size: Rows of tokens to evaluate at once; `None` for all.
    """

    examples: Examples | None = dataclasses.field(default=None, repr=False)
    observable: LogitObservable = LogitObservable()
    _: dataclasses.KW_ONLY
    size: int | None = None
    metric: Literal["activation", "identity"] = "activation"
    chunk_size: int | None = 1
    mesh: Mesh | None = None

    def __post_init__(self) -> None:
        check_kind("observable", self.observable, LogitObservable)
        if self.size is not None:
            check_count("calibration_size", self.size)

    def probe(
        self, model: LanguageModel, batch: Batch, controller: control.Controller | None
    ) -> control.Probe:
        """The probe on packed examples. The top k are those with `controller` attached."""
        observed, is_split = self.observable.prepare(model, batch, controller), len(batch) > 1
        return control.Probe(
            observed,
            self.observable,
            metric=self.metric,
            dimension=self.observable.dimension(model, observed),
            chunk_size=self.chunk_size if is_split else None,
            mesh=self.mesh if is_split else None,
        )


class Split(NamedTuple):
    """The support and the calibration examples that were drawn, and how many were on offer."""

    support: list[Example]
    observed: list[Example]
    available: tuple[int, int]

    def pack(self, model: LanguageModel, packing: Packing) -> Iterator[tuple[Batch, Usage]]:
        """The rows of the support, and then those of the calibration."""
        for examples, total in zip((self.support, self.observed), self.available):
            batch, usage = packing.pack(model, examples)
            yield batch, dataclasses.replace(usage, available=total)


def draw_split(
    model: LanguageModel,
    support: Support,
    calibration: Calibration,
    packing: Packing,
    wanted: tuple[int, int],
    key: PRNGKeyArray,
) -> Split:
    """Disjoint random sets. `wanted` is the default `D`, and the most examples to spend on it."""
    check_kind("support", support, Support)
    check_kind("calibration", calibration, Calibration)
    given, is_shared = as_examples(support.examples), calibration.examples is None
    rest = shuffled(given, key)[: support.size]
    source = given if calibration.examples is None else calibration.examples
    offered = distinct(shuffled(source, key))
    pool = offered if is_shared else unseen(offered, rest, "calibration", "in the support")
    if is_shared and len(pool) < 2:
        raise ValueError("One example cannot be split into support and calibration; add another.")
    dimension, most = wanted
    first = pool[: min(len(pool) // (2 if is_shared else 1), most)]
    size = calibration.size or _enough(model, first, calibration.observable, dimension, packing)
    if not is_shared:
        return Split(rest, pool[:size], (len(given), len(offered)))
    rest, observed = split_examples(given, size, key=key)
    return Split(rest[: support.size], observed, (len(given), len(given)))


def solver_for(probe: control.Probe, solver: AnySolver) -> Solver:
    """The solver, with fewer tangents at once if the probe's rows are long."""
    solver = checked_solver(solver)
    if not isinstance(solver, control.DirectSolver):
        return solver
    most = max(_TANGENT_TOKENS // np.shape(probe.calibration.tokens)[1], 1)
    return dataclasses.replace(solver, tangents=min(solver.tangents, most))


def _enough(
    model: LanguageModel, pool: list, observable: LogitObservable, dimension: int, packing: Packing
) -> int:
    """The fewest examples that give this `D`, since the tangent's cost grows with them."""
    with warnings.catch_warnings(action="ignore"):  # Packing the chosen examples warns again.
        batch, usage = dataclasses.replace(packing, batch_tokens=1).pack(model, pool)
    ends = np.cumsum(np.concatenate([per_example(row, row.supervised) for row in batch]))
    per_token = observable.dimension(model, batch) // usage.tokens
    needed = 1 + int(np.searchsorted(ends * per_token, dimension))
    return min(needed + usage.available - usage.examples, len(pool))
