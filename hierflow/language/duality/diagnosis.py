"""The duality test on a language model, and gates that follow its weight steps."""

import dataclasses
import warnings
from collections.abc import Iterator

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from ... import control
from ..._core.checks import check_count
from ..._core.results import AbstractResult, Evidence, Status
from ...control.duality.solvers import AnySolver
from ..gating.fitting import Fit
from ..gating.losses import completion_loss
from ..gating.options import Gates
from ..network.model import LanguageModel, check_controller, tied_to
from ..text.batches import Batch, Packing, Usage
from ..text.encoding import is_templated
from ..text.splits import Progress, counted, epochs, silent
from .budget import Budget, gate_budget
from .setting import Calibration, Support, draw_split, solver_for

# The settings of the duality article: gates this few and this small stay near their tangent.
_BOX, _GATES = 0.05, 128
_SECANT_ADAM = optax.adam(0.005)
# At `D = 8 k` a random field leaves 0.94, so a low residual cannot come from counting alone.
_DIMENSIONS_PER_GATE, _MOST_CALIBRATION_EXAMPLES = 8, 32
# A diagnosis adds the gate budget only if its tangent passes over no more tokens than this.
_MOST_BUDGET_TOKENS = 2**18


@dataclasses.dataclass(frozen=True)
class Controls:
    """What a diagnosis measures beside its verdict.

    Attributes:
        random_gates: Draws of `k` random gates to compare with. Each costs another projection.
        secant_steps: Gates at zero are trained for this many steps to give the secant a ray.
            Zero leaves the secant out.
        budget: The gate budget to take on the same examples, or `None`. It is left out, with a
            warning, if `D` times the longest example is over 262,144 tokens.
    """

    random_gates: int = 2
    secant_steps: int = 10
    budget: Budget | None = Budget()

    def __post_init__(self) -> None:
        check_count("random_gates", self.random_gates, 0)
        check_count("secant_steps", self.secant_steps, 0)


class DualityReport(AbstractResult):
    """A diagnosis of a language model, and what it was made from.

    Attributes:
        diagnosis: The verdict, the residual ladder, the `eta` sweep and the random controls.
        secant: The curvature along the ray to a trained controller. It does not bear on duality.
        controller: The gates, at the state that was tested.
        support: The examples that the weight step learned from.
        calibration: The examples that were observed.
        budget: The residual against the number of gates, with no gate attached.
    """

    diagnosis: control.Diagnosis
    secant: control.Secant | None
    controller: control.Controller
    status: Status
    support: Usage = eqx.field(static=True)
    calibration: Usage = eqx.field(static=True)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)
    budget: control.GateBudget | None = None


def diagnose_step(
    model: LanguageModel,
    support: Support,
    calibration: Calibration = Calibration(),
    gates: Gates | control.Controller = Gates(),
    *,
    controls: Controls = Controls(),
    packing: Packing = Packing(),
    solver: AnySolver = None,
    thresholds: control.Thresholds | None = None,
    key: PRNGKeyArray | None = None,
    progress: Progress = silent,
) -> DualityReport:
    """Test whether bounded gates can do to the logits what one weight step does.

    The main cost is `min(k, D)` tangent passes over the calibration tokens, for the chosen gates
    and again for each random draw.

    Args:
        gates: How to choose them, 128 by default; or a controller to test at its own values.
        controls: The random gates, the secant and the gate budget.
        solver: As in `hf.control.diagnose_step`, and so are the `thresholds`. On long rows it
            takes fewer `tangents` at once.
        key: For the split, the draws and the probes; a fixed one by default.
        progress: Called as `progress(label, done, total)`.
    """
    keys = jax.random.split(jax.random.key(0) if key is None else key, 4)
    if controls.budget is not None:
        model.sites(controls.budget.families)  # Refuses a mistyped family before any work.
    test = _Test(model, support, calibration, gates, packing, keys, progress)
    probe, tested = test.probe, test.controller
    solving = f"Projecting D = {probe.dimension} on k = {tested.size} gates"

    def rows_then_solving() -> Iterator[Batch]:
        yield from test.step.support
        progress(solving, 0, 1)

    diagnosis = control.diagnose_step(
        test.model,
        probe,
        dataclasses.replace(test.step, support=rows_then_solving()),
        tested,
        solver=solver_for(probe, solver),
        thresholds=thresholds,
        random_gates=controls.random_gates,
        key=keys[2],
    )
    progress(solving, 1, 1)
    secant = budget = None
    if controls.secant_steps:
        end = tested
        if not np.any(tested.values):
            steps = controls.secant_steps
            batches = counted(epochs(test.batch, keys[3]), steps, "Training gates", progress)
            trained = (test.model, completion_loss, batches, tested, _SECANT_ADAM)
            end = control.fit_gates(*trained, steps=steps).controller
        observed = (test.model, probe.observable, probe.calibration)
        secant = control.secant(*observed, end, chunk_size=probe.chunk_size, mesh=probe.mesh)
    if controls.budget is not None:
        if obstacle := _budget_obstacle(diagnosis, probe.calibration):
            warnings.warn(f"The gate budget is left out: {obstacle}.", stacklevel=2)
        else:  # The same key and size draw the same examples.
            same = dataclasses.replace(calibration, size=len(test.split.observed))
            options: dict = {"packing": packing, "key": key, "progress": progress}
            options["thresholds"] = diagnosis.thresholds
            budget = gate_budget(model, support, same, controls.budget, **options)
    tested = tested.for_model(model)
    return DualityReport(diagnosis, secant, tested, diagnosis.status, *test.usages, budget=budget)


def follow_field(
    model: LanguageModel,
    support: Support,
    calibration: Calibration = Calibration(),
    gates: Gates | control.Controller = Gates(),
    following: control.Following = control.Following(5),
    *,
    packing: Packing = Packing(),
    solver: AnySolver = None,
    thresholds: control.Thresholds | None = None,
    key: PRNGKeyArray | None = None,
    progress: Progress = silent,
) -> Fit:
    """Field-locked fitting: move the gates so that they imitate one weight step after another.

    A step takes one row of the support, and costs about one diagnosis. `following` gives the
    number of steps, and the other arguments are those of `diagnose_step`. The ledger is in the
    result's `locked`.
    """
    keys = jax.random.split(jax.random.key(0) if key is None else key, 3)
    test = _Test(model, support, calibration, gates, packing, keys, progress)
    progress("Following the field", 0, following.steps)
    run = control.follow_field(
        test.model,
        test.probe,
        dataclasses.replace(test.step, support=epochs(test.batch, keys[2])),
        test.controller,
        following,
        solver=solver_for(test.probe, solver),
        thresholds=thresholds,
        progress=lambda done, _: progress("Following the field", done, following.steps),
    )
    chat = is_templated(test.split.support, packing.chat)
    controller = tied_to(model, run.controller, chat, packing.end_token)
    passes = len(run.verdicts) / len(test.batch)
    return Fit(controller, run.losses, run, run.status, passes, *test.usages)


class _Test:
    """The inputs of `hf.control`. The model shows its taps the controller's sites."""

    def __init__(
        self,
        model: LanguageModel,
        support: Support,
        calibration: Calibration,
        gates: Gates | control.Controller,
        packing: Packing,
        keys: PRNGKeyArray,
        progress: Progress,
    ):
        if isinstance(gates, Gates):
            if gates.box == "auto":
                raise ValueError("The box 'auto' is for an ordinary fit; give a number here.")
            size, attached = gates.size(model, _GATES), None
        else:
            check_controller(model, gates)
            size, attached = gates.size, gates
        wanted = (_DIMENSIONS_PER_GATE * size, _MOST_CALIBRATION_EXAMPLES)
        self.split = draw_split(model, support, calibration, packing, wanted, keys[0])
        (self.batch, usage), (observed, observed_usage) = self.split.pack(model, packing)
        self.usages = usage, observed_usage
        self.probe = calibration.probe(model, observed, attached)
        if isinstance(gates, Gates):
            box = float(gates.box or _BOX)
            gates = gates.make(model, size, self.batch, keys[1], progress).clip(box)
        self.model, self.controller = model.with_sites(gates.widths), gates
        self.step = support.step(self.model, self.batch, progress)


def _budget_obstacle(diagnosis: control.Diagnosis, rows: Batch) -> str | None:
    dimension, length = diagnosis.dimension, int(np.max(rows.positions)) + 1
    if diagnosis.verdict in (control.Verdict.FAILED_PROBE, control.Verdict.ZERO_FIELD):
        return f"the verdict is {diagnosis.verdict.value}"
    if dimension < max(diagnosis.thresholds.weak_ratio, 2):
        return f"D = {dimension} is too small to test even one gate"
    if dimension * length > _MOST_BUDGET_TOKENS:
        return (
            f"it would take {dimension:,} backward passes over {length:,} tokens. Observe fewer "
            "logits or shorter examples, or call hf.language.gate_budget, which has no such limit"
        )
    return None
