"""What a duality test observes."""

import dataclasses
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from ..._core.checks import check_choice, check_count
from ..._core.sharding import device_count
from ..._core.signatures import takes
from ..._core.tracing import version_of
from ..gates.batches import as_batch
from ..gates.controller import Controller
from ..gates.taps import GatedFunction, Tap, check_gated
from .chart import Chart


def outputs(model: PyTree, batch: PyTree, tap: Tap) -> Array:
    """The default observable: `model(x, tap)` for each input of a batch `x` or `(x, y, ...)`.

    The model is mapped over the leading axis, unless it has a true attribute `batched`. One that
    takes no tap is called without it.
    """
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    if not callable(model):
        raise TypeError(f"A {type(model).__name__} cannot be called as a model; pass observable=.")
    call = (lambda x: model(x, tap)) if takes(model, 2) else (lambda x: model(x))
    return call(inputs) if getattr(model, "batched", False) else jax.vmap(call)(inputs)


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """An observable on a calibration batch. Nothing is ever trained on that batch.

    Attributes:
        calibration: The batch that is observed.
        observable: `observable(model, batch, tap)`, an array; by default the model's outputs.
        metric: How a gate's motion is weighed: "activation" for its channel's mean square on this
            batch, or "identity".
        dimension: `D`, if the observable has constraints other than zero padding, and rows that
            sum to zero or one.
        chunk_size: Examples to evaluate at once; all by default. The observable must then have one
            row for each example.
        mesh: Devices that share the examples, with the same condition.
    """

    calibration: PyTree = dataclasses.field(repr=False)
    observable: GatedFunction = outputs
    _: dataclasses.KW_ONLY
    metric: Literal["activation", "identity"] = "activation"
    dimension: int | None = None
    chunk_size: int | None = None
    mesh: Mesh | None = None

    def __post_init__(self) -> None:
        check_choice("metric", self.metric, ("activation", "identity"))
        check_gated("observable", self.observable)
        device_count(self.mesh)
        for name in ("dimension", "chunk_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))


def chart_of(model: PyTree, probe: Probe, controller: Controller | None) -> Chart:
    """The probe as a function of the model and of a gate step, with `controller` attached."""
    check_kind("probe", probe, Probe)
    controller = Controller([], []) if controller is None else controller
    controller.check_model(model)
    # The identity is static, so with it each model would compile anew.
    batch, state = as_batch(probe.calibration), controller.without_identity()
    is_identity = np.asarray(probe.metric == "identity")
    chart = Chart(probe.observable, batch, state, probe.chunk_size, probe.mesh, is_identity)
    return dataclasses.replace(chart, version=version_of(chart, model))


def check_kind(name: str, value: object, kind: type) -> None:
    """Refuse anything else in the place of an option object."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, but it is a {type(value).__name__}.")
