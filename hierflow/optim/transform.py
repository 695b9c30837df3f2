"""The Optax primitive: the spectral map on every matrix of a pytree."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PyTree

from .._core.checks import check_choice
from .._core.patterns import best_match, check_patterns
from .._core.results import Status
from .layout import Layout, MatrixView, check_layout
from .leaves import flatten
from .plan import Leaf, plan_leaves
from .routes import Method, map_stack
from .settings import Moment, Scheduled, Setting, check_blocks, check_setting, evaluate
from .spectral import check_method, check_power, working_dtype

Scaling = Literal["unit_rms", "orthogonal", "width", "spectral", "adamw"]

# The multiple of the polar factor that each scaling gives at power 0, from (inputs, outputs).
_POLAR_MULTIPLES: dict[str, Callable[[int, int], float]] = {
    "orthogonal": lambda inputs, outputs: 1.0,
    "width": lambda inputs, outputs: math.sqrt(max(1, outputs / inputs)),
    "spectral": lambda inputs, outputs: math.sqrt(outputs / inputs),
    "adamw": lambda inputs, outputs: 0.2 * math.sqrt(max(inputs, outputs)),
}


class SpectralState(NamedTuple):
    """The number of steps taken, and the first step whose matrices could not be mapped."""

    count: Int[Array, ""]  # type: ignore[assignment]  # Optax's name hides `tuple.count`.
    status: Status


class Transformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that keeps its module, so its hyperparameters are pytree leaves."""

    @classmethod
    def of(cls, module: PyTree) -> "Transformation":
        """Wrap a module's `init` and `update`. Unlike its bound methods, these can be jitted."""
        methods = type(module).init, type(module).update
        return cls(*(jax.tree_util.Partial(method, module) for method in methods))

    @property
    def rule(self) -> PyTree:
        """The module that holds the hyperparameters."""
        return self.update.args[0]  # type: ignore[attr-defined]


class SpectralScaling(eqx.Module):
    """The module behind `scale_by_spectral_power`, which documents its fields."""

    power: Scheduled
    powers: dict[str, Setting]
    layout: Layout
    labels: PyTree
    exclude: PyTree
    method: str = eqx.field(static=True)
    scaling: str = eqx.field(static=True)
    tolerance: float | None = eqx.field(static=True)

    def __check_init__(self) -> None:
        check_setting("power", self.power)
        check_layout(self.layout)
        check_method(self.method, self.tolerance)
        check_choice("scaling", self.scaling, ("unit_rms", *_POLAR_MULTIPLES))
        named = {f"powers[{label!r}]": power for label, power in self.powers.items()}
        for name, power in {"power": self.power, **named}.items():
            if not callable(power):
                check_power(name, power, self.method)

    def plan(self, tree: PyTree) -> list[Leaf]:
        """The treatment of each leaf, in the order of `flatten`. It depends on shapes only."""
        plan = plan_leaves(tree, self.layout, self.labels, self.exclude)
        for leaf in plan:
            if leaf.view and not leaf.view.oriented and self.scaling in ("width", "spectral"):
                raise ValueError(
                    f"scaling={self.scaling!r} must know which axis of {leaf.path!r} is the input. "
                    'Pass layout="equinox" for (out, in) weights, or layout="flax" for (in, out).'
                )
        shaped = [leaf.label for leaf in plan if leaf.view or not leaf.trained]
        if plan:
            check_patterns("powers", set(self.powers) - {"*"}, shaped, "label of a matrix")
        return plan

    def power_of(self, leaf: Leaf) -> tuple[str, Setting]:
        """The option that sets a leaf's power, by name and value."""
        label = best_match(self.powers, leaf.label)
        if label is None:
            return "power", self.power
        return f"powers[{label!r}]", self.powers[label]

    def init(self, params: PyTree) -> SpectralState:
        """Check the options against `params`, and start the count."""
        self.plan(params)
        return SpectralState(jnp.zeros((), jnp.int32), Status.of())

    def update(
        self, updates: PyTree, state: SpectralState, params: PyTree = None, **extra_args: PyTree
    ) -> tuple[PyTree, SpectralState]:
        """Map the matrices, and pass the other leaves on."""
        _, leaves, structure = flatten(updates)
        moment = Moment(state.count, updates, params)
        mapped, state = self.apply(self.plan(updates), dict(enumerate(leaves)), state, moment)
        cast = [mapped[i].astype(x.dtype) if i in mapped else x for i, x in enumerate(leaves)]
        return structure.unflatten(cast), state

    def apply(
        self, plan: list[Leaf], directions: dict[int, Array], state: SpectralState, moment: Moment
    ) -> tuple[dict[int, Array], SpectralState]:
        """The mapped `directions` of the matrix leaves by position, in their working dtypes.

        Leaves with equal sides and dtype go through their route as one batch.
        """
        groups: dict[tuple, dict[int, MatrixView]] = collections.defaultdict(dict)
        for index, leaf in enumerate(plan):
            if leaf.view:
                groups[leaf.view.sides, jnp.result_type(leaf.value)][index] = leaf.view

        mapped, failed = {}, jnp.asarray(False)
        for (sides, stored), views in groups.items():
            dtype, stacks, powers = working_dtype(stored), [], []
            for index, view in views.items():
                power = evaluate(*self.power_of(plan[index]), moment, dtype, plan[index].value)
                powers.append(jnp.broadcast_to(power, view.count))
                stacks.append(view.to_stack(jnp.asarray(directions[index], dtype)))
            given = jnp.concatenate(stacks), jnp.concatenate(powers)
            counts = [view.count for view in views.values()]
            result, rank, valid, sound = map_stack(*given, self.method, self.tolerance, stored)
            # A gradient that is not finite gives NaN, so that the caller sees a divergence. If the
            # factorisation of a finite one fails, that matrix skips the step and keeps its weights.
            result = jnp.where((valid & ~sound)[:, None, None], 0, result)
            failed |= ~sound.all()
            if self.scaling != "unit_rms":
                of_sides = _POLAR_MULTIPLES[self.scaling]
                multiples = [of_sides(view.inputs, view.outputs) for view in views.values()]
                # The polar factor's squared norm is its rank, where unit RMS has `m n`.
                rank = jax.lax.stop_gradient(jnp.where(sound, rank, 0))
                polar = jnp.sqrt(rank / math.prod(sides))
                result *= (np.repeat(multiples, counts).astype(dtype) * polar)[:, None, None]
            for (index, view), part in zip(views.items(), jax.lax.split(result, counts)):
                mapped[index] = view.from_stack(part)
        status = state.status.then(Status.of("non_finite", where=failed, step=state.count))
        return mapped, SpectralState(jnp.asarray(optax.safe_increment(state.count)), status)


def scale_by_spectral_power(
    power: Scheduled = 0.0,
    *,
    powers: Mapping[str, Setting] | None = None,
    layout: Layout = None,
    labels: PyTree[str] | Callable[[PyTree], PyTree[str]] = None,
    exclude: Sequence[str] | PyTree[bool] = (),
    method: Method = "accurate",
    scaling: Scaling = "unit_rms",
    tolerance: float | None = None,
) -> Transformation:
    """Apply `spectral_power` to every matrix of the updates, and pass the other leaves on.

    It has no learning rate and no minus sign: chain it as you would `optax.scale_by_adam`.
    The arguments are those of `muon`. Its state has the fields `count` and `status`.
    """
    blocks = check_blocks("powers", powers)
    module = SpectralScaling(power, blocks, layout, labels, exclude, method, scaling, tolerance)
    return Transformation.of(module)
