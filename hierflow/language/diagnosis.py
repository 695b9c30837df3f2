"""The duality test on a language model, from examples to the verdict."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from .. import control
from .._core.checks import check_count, check_positive
from .._core.results import AbstractResult, Evidence, Status
from .batches import Batch, Usage
from .examples import Examples
from .experiment import (
    GateChoice,
    Progress,
    counted,
    memory_options,
    silent,
    support_and_calibration,
    weight_optimizer,
)
from .fitting import train
from .model import LanguageModel
from .observables import LogitObservable, completion_loss


class DualityReport(AbstractResult):
    """A diagnosis of a language model, and what it was made from.

    Attributes:
        diagnosis: The verdict, the residual ladder, the `eta` sweep and the random controls.
        secant: The curvature along the ray to a trained controller. It does not bear on duality.
        controller: The gates, at the state that was tested.
        support: The examples that the weight step learned from.
        calibration: The examples that were observed.
    """

    diagnosis: control.Diagnosis
    secant: control.Secant | None
    controller: control.Controller
    status: Status
    support: Usage = eqx.field(static=True)
    calibration: Usage = eqx.field(static=True)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)


def diagnose(
    model: LanguageModel,
    support: Examples,
    calibration: Examples | None = None,
    *,
    gates: int | None = None,
    hook: str | None = None,
    select: str | None = None,
    box: float | None = None,
    controller: control.Controller | None = None,
    observable: str = "top_k",
    top_k: int = 32,
    optimizer: str | optax.GradientTransformation = "sgd",
    eta: float = 1e-5,
    support_size: int | None = 64,
    calibration_size: int | None = None,
    random_gates: int = 2,
    secant_steps: int = 10,
    batch_tokens: int = 256,
    max_length: int | None = None,
    chat: bool = False,
    key: PRNGKeyArray | None = None,
    mesh: Mesh | None = None,
    progress: Progress = silent,
    **options: Any,
) -> DualityReport:
    """Test whether bounded gates can do to the logits what one weight step does.

    The main cost is `min(k, D)` tangent passes over the calibration tokens, for the chosen gates
    and again for each random draw.

    Args:
        model: The language model.
        support: The examples that the weight step learns from and that saliency is taken on. As in
            `pack`, and so are `batch_tokens`, `max_length` and `chat`.
        calibration: The examples that are observed; by default split off the support at random.
        gates: The budget `k`, by default 128. It, `hook`, `select` and `box` are as in `fit`.
        controller: Gates to test at their own values, in place of those four.
        observable: `"target"`, `"top_k"` or `"full"`, as in `LogitObservable`, with its `top_k`.
        optimizer: A name for `weight_optimizer`, or an Optax optimizer at a rate of one.
        eta: The step size.
        support_size: The most support examples to use, drawn at random; `None` for all.
        calibration_size: The same for calibration. By default the fewest that give `D >= 8 k`, up
            to 32, and up to half of a set that is split.
        random_gates: Draws of `k` random gates to compare with.
        secant_steps: Gates at zero are trained for this many steps to give the secant a ray.
            Zero leaves the secant out.
        key: For the split, the draws and the probes; a fixed one by default.
        mesh: Devices that share the calibration rows.
        progress: Called as `progress(label, done, total)`.
        **options: For `hf.control.diagnose`, such as `thresholds`, `ridge` or `parameters`.

    Returns:
        The diagnosis, the secant, and how many examples were used.
    """
    check_positive("eta", eta)
    check_count("random_gates", random_gates, 0)
    check_count("secant_steps", secant_steps, 0)
    keys = jax.random.split(jax.random.key(0) if key is None else key, 4)
    choice = GateChoice(controller, gates, hook, select, box)
    size, logits = choice.size(model, 128), LogitObservable(observable, top_k)
    rule = weight_optimizer(optimizer) if isinstance(optimizer, str) else optimizer
    packing = {"batch_tokens": batch_tokens, "max_length": max_length, "chat": chat}
    sizes = (support_size, calibration_size)
    (batch, usage), (observed, observed_usage) = support_and_calibration(
        model, support, calibration, sizes, logits, size, keys[0], **packing
    )
    observed = logits.prepare(model, observed, controller)
    tested = choice.make(model, size, batch, keys[1], progress)
    options = memory_options(observed, mesh) | options
    solving = f"Projecting D = {logits.dimension(model, observed)} on k = {size} gates"

    def support_rows() -> Iterator[Batch]:
        yield from counted(iter(batch), len(batch), "Taking the weight step", progress)
        progress(solving, 0, 1)

    diagnosis = control.diagnose(
        model,
        completion_loss,
        support_rows(),
        observed,
        tested,
        observable=logits,
        eta=eta,
        optimizer=rule,
        weight=Batch.count,
        dimension=logits.dimension(model, observed),
        random_gates=random_gates,
        key=keys[2],
        **options,
    )
    progress(solving, 1, 1)
    secant = None
    if secant_steps:
        end = tested
        if not np.any(tested.values):
            end = train(model, batch, tested, secant_steps, keys[3], progress).controller
        split = {name: options[name] for name in ("chunk_size", "mesh")}
        secant = control.secant(model, logits, observed, end, **split)
    tested = tested.for_model(model)
    return DualityReport(diagnosis, secant, tested, diagnosis.status, usage, observed_usage)
