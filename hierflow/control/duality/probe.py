"""What a duality test observes."""

import dataclasses

from jax.sharding import Mesh
from jaxtyping import PyTree

from ..._core.checks import check_choice, check_count
from ..gates.controller import Controller
from ..gates.taps import GatedFunction
from .chart import Chart, outputs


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
    metric: str = "activation"
    dimension: int | None = None
    chunk_size: int | None = None
    mesh: Mesh | None = None

    def __post_init__(self) -> None:
        check_choice("metric", self.metric, ("activation", "identity"))
        if self.dimension is not None:
            check_count("dimension", self.dimension)


def chart_of(model: PyTree, probe: Probe, controller: Controller | None) -> Chart:
    """The probe as a function of the model and of a gate step, with `controller` attached."""
    if not isinstance(probe, Probe):
        raise TypeError(f"probe must be an hf.control.Probe, but it is a {type(probe).__name__}.")
    parts = probe.observable, probe.calibration, controller, probe.chunk_size, probe.mesh
    return Chart.of(model, *parts)
