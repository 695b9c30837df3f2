"""Reading the residual ladder, in order, into one verdict."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Array

from ..._core.checks import check_positive

_FIT_MAY_WORK = (
    "A refuted step does not mean a failed fit: a fit needs only to lower the loss, by any route, "
    "and gates often learn a task whose weight steps they cannot imitate."
)


class Verdict(enum.StrEnum):
    """What a diagnosis concludes. Only `DUAL` and `REFUTED` decide the question."""

    FAILED_PROBE = "failed_probe"
    ZERO_FIELD = "zero_field"
    UNCONVERGED = "unconverged"
    RIDGE_DOMINATED = "ridge_dominated"
    NOISY_FIELD = "noisy_field"
    UNABLE_TO_REFUTE = "unable_to_refute"
    REFUTED = "refuted"
    CURVED = "curved"
    BOX_LIMITED = "box_limited"
    DUAL = "dual"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Thresholds:
    """Every number that a verdict is compared with.

    Attributes:
        epsilon: The largest residual that counts as dual.
        probe: The largest adjoint or symmetry gap that passes.
        ridge_share: A solve is ridge-dominated when removing the ridge lowers its residual by more
            than this share, or to `epsilon`.
        weak_ratio: A test is weak while `D < weak_ratio * k`.
        plateau: The largest gap between measured and exact field on the `eta` plateau.
        zero_field: The field is zero when a step of `eta = 1` would move the observable by at most
            this many roundings of it.
    """

    epsilon: float = 0.1
    probe: float = 1e-3
    ridge_share: float = 0.1
    weak_ratio: float = 2.0
    plateau: float = 0.05
    zero_field: float = 4.0

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            check_positive(name, value, allow_zero=name == "zero_field")
        if self.epsilon >= 1:
            raise ValueError(
                f"epsilon must be below 1, which doing nothing scores: {self.epsilon}."
            )


def power_of(dimension: int, gates: int, thresholds: Thresholds) -> str:
    """How far an observable of this dimension can refute duality for this many gates."""
    if dimension <= gates:
        return "unable to refute"
    return "weak" if dimension < thresholds.weak_ratio * gates else "full"


def rounding_of(observed: Array) -> float:
    """The size of one rounding of the observable."""
    return float(np.finfo(observed.dtype).eps) * float(np.linalg.norm(np.asarray(observed, float)))


def is_zero_field(norm: float, rounding: float, eta: float, thresholds: Thresholds) -> bool:
    """Whether a step of size one would move the observable by no more than rounding."""
    return norm <= thresholds.zero_field * rounding * eta


def read_ladder(
    ladder: Mapping[str, Any], rounding: float, thresholds: Thresholds
) -> tuple[Verdict, str, str]:
    """The verdict, its reason and what to try next.

    Args:
        ladder: The numbers of `Diagnosis.summary`.
        rounding: The size of one rounding of the observable.
        thresholds: What they are compared with.
    """
    gap = np.maximum(ladder["adjoint_gap"], ladder["symmetry_gap"])
    if not gap <= thresholds.probe:
        return (
            Verdict.FAILED_PROBE,
            f"No verdict: a probe gap of {gap:.2g} exceeds {thresholds.probe:g}, so the tangent "
            "and its transpose are not one operator and no residual can be read.",
            "Check custom derivative rules, and any half-precision step inside the model.",
        )
    if is_zero_field(ladder["field_norm"], rounding, ladder["eta"], thresholds):
        return (
            Verdict.ZERO_FIELD,
            "The field is zero: the weight step moves this observable by no more than rounding, "
            "so there is nothing to imitate.",
            "Use a support batch with a nonzero gradient that shares features with the calibration "
            "batch, or widen the parameter filter.",
        )
    if ladder["range_residual"] <= thresholds.epsilon:
        verdict, reason, advice = _read_low_residual(ladder, rounding, thresholds)
    else:
        verdict, reason, advice = _read_high_residual(ladder, thresholds)
    sizes = f"D = {ladder['dimension']} against k = {ladder['active_gates']} active gates"
    if ladder["power"] == "weak":
        reason += f" The test is weak: {sizes}."
    elif ladder["power"] != "full":
        reason += f" With {sizes}, this observable is unable to refute duality."
        if verdict in (Verdict.DUAL, Verdict.REFUTED):
            advice = "Observe more coordinates or examples, or use fewer gates."
            verdict = Verdict.UNABLE_TO_REFUTE
    return verdict, reason, advice


def _read_high_residual(
    ladder: Mapping[str, Any], thresholds: Thresholds
) -> tuple[Verdict, str, str]:
    residual, distance, epsilon = ladder["range_residual"], ladder["distance"], thresholds.epsilon
    solve_better = "Work in float64, raise max_steps or the ridge, or use the direct solver."
    if ladder["least_residual"] <= epsilon:
        reason = (
            f"The residual of {residual:.3g} is only an upper bound: the solve did not converge, "
            "or the tangent has directions that are lost in rounding."
        )
        return Verdict.UNCONVERGED, reason, solve_better
    if distance <= max(epsilon, (1 - thresholds.ridge_share) * residual):
        return (
            Verdict.RIDGE_DOMINATED,
            f"The ridge of {ladder['ridge']:g} holds the residual at {residual:.3g}; without it "
            f"the residual is at most {distance:.3g}.",
            "Lower the ridge: it is absolute, and large for the scale of this tangent.",
        )
    if not ladder["distance_converged"]:
        reason = (
            f"The residual is {residual:.3g}, but the solve that measures its ridge bias did not "
            "converge, so it is only an upper bound."
        )
        return Verdict.UNCONVERGED, reason, solve_better
    # Distance to a subspace is 1-Lipschitz, so the exact field is at least this far from the range.
    gap = ladder["field_gap"]
    if ladder["field"] == "measured" and not distance * max(1 - gap, 0) - gap > epsilon:
        return (
            Verdict.NOISY_FIELD,
            f"The measured field is {gap:.3g} away from its first-order value, which could account "
            f"for the residual of {residual:.3g}.",
            f'Use field="exact", or eta = {ladder["best_eta"]:.3g}, where the gap is smallest.',
        )
    return (
        Verdict.REFUTED,
        f"The range residual is {residual:.3g}, above epsilon = {epsilon:g}, with clean probes and "
        "beyond the error of the solve: these gates cannot express this step.",
        f"{_FIT_MAY_WORK} To imitate more of the step, try more gates or other sites; the gate "
        "budget says how many and where.",
    )


def _read_low_residual(
    ladder: Mapping[str, Any], rounding: float, thresholds: Thresholds
) -> tuple[Verdict, str, str]:
    epsilon, realized = thresholds.epsilon, ladder["realized_residual"]
    clipped, bounded = ladder["clipped_residual"], ladder["bounded_realized_residual"]
    in_range = f"The field is in range (residual {ladder['range_residual']:.3g})"
    next_step = "Repeat on other batches, and compare with random gates."
    if clipped <= epsilon:
        reason = f"{in_range}, and a step inside the box realizes it to {clipped:.3g}."
        return Verdict.DUAL, reason, next_step
    if bounded <= epsilon:
        reason = (
            f"{in_range}. Clipping the free update leaves {clipped:.3g}, but the box-constrained "
            f"update realizes it to {bounded:.3g}."
        )
        return Verdict.DUAL, reason, "Apply `projection.bounded_update`, not the clipped update."
    if realized <= epsilon:
        proof = "" if ladder["bounded_converged"] else " before its solve ran out of steps"
        return (
            Verdict.BOX_LIMITED,
            f"{in_range} and realized to {realized:.3g}, but the box binds: clipping changes "
            f"{ladder['clipped_fraction']:.0%} of the gates and leaves {clipped:.3g}, and the "
            f"box-constrained update leaves {bounded:.3g}{proof}.",
            "Report the clipped residual. Lower eta, or widen the box.",
        )
    below_plateau = ladder["best_eta"] > ladder["eta"] and ladder["field_gap"] > epsilon / 2
    if below_plateau or rounding > epsilon * ladder["field_norm"]:
        return (
            Verdict.NOISY_FIELD,
            f"{in_range}, but so small a step is lost in rounding: it leaves {realized:.3g}.",
            "Raise eta to the plateau of the sweep, or work in float64.",
        )
    return (
        Verdict.CURVED,
        f"{in_range}, but taking the step leaves {realized:.3g}: it is too long for the curvature "
        "of the gates.",
        "Lower eta; this error falls in proportion to it.",
    )
