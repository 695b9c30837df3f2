"""What a controller holds."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from ..._core.checks import check_count
from ...control import Controller
from ..network.model import LanguageModel, check_controller


def share_on_box(values: ArrayLike, box: float) -> float:
    """The share of gates that the box holds back."""
    # The margin lets a gate that was clipped in float32 count in float64 too.
    return float(np.sum(np.abs(values) >= box * (1 - 1e-6)) / (np.size(values) or 1))


def inspect_controller(
    controller: Controller, model: LanguageModel | None = None, *, top: int = 10
) -> dict[str, Any]:
    """Describe a controller in plain Python values. Its size is no evidence for duality.

    It lists the sizes at each site and the `top` largest gates. With a `model`, a controller that
    does not fit it is refused.
    """
    check_count("top", top, 0)
    if model is not None:
        check_controller(model, controller)
    values, sites = np.asarray(controller.values), controller.sites
    channels, scales = controller.channels.tolist(), np.exp(values).tolist()

    def describe(part: np.ndarray) -> dict[str, Any]:
        return {
            "gates": part.size,
            "norm": float(np.linalg.norm(part)),
            "max_abs": float(np.abs(part).max(initial=0)),
            "on_box": share_on_box(part, controller.box),
        }

    largest = [
        {"site": sites[i], "channel": channels[i], "value": float(values[i]), "scale": scales[i]}
        for i in np.argsort(-np.abs(values), kind="stable")[:top]
    ]
    by_site = {site: values[[own == site for own in sites]] for site in dict.fromkeys(sites)}
    return {
        **describe(values),
        "box": controller.box,
        "identity": controller.identity,
        **controller.origin._asdict(),
        "sites": [{"site": site, **describe(part)} for site, part in by_site.items()],
        "largest": largest,
    }
