"""What a result says about itself: whether it succeeded, and how far it can be trusted."""

import dataclasses
import enum
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from .checks import Numbers, is_traced, numpy_for
from .trees import nodes_of


class Evidence(enum.StrEnum):
    """The four levels at which a reported quantity can stand."""

    EXACT = "exact algebra"
    THEOREM = "imported theorem"
    CONJECTURE = "conjecture checked numerically"
    MEASUREMENT = "measurement"


# Checkpoints store a position in this table, so new entries go at the end.
_MESSAGES = {
    "ok": "succeeded",
    "diverged": "the run reached a non-finite value; try a smaller learning rate",
    "not_converged": "the solver stopped before it met its tolerance",
    "non_finite": "an input or an intermediate value was NaN or infinite",
    "out_of_steps": "the solver used all its steps; raise max_steps or loosen the tolerance",
    "unreliable": "a few samples dominate the averages, so the errors cannot be trusted",
    "failed_probe": "the forward and transpose products are not adjoint to each other",
    "parted": "solves of one problem have drifted apart, so their mean is the state of none of "
    "them; the dynamics amplify the error of the averages, as at a saddle or under chaos",
    "not_concentrated": "single runs at this dimension scatter widely around the limit, which "
    "then describes none of them; use hf.Simulate",
    # What follows a slash adds to the message, and is no part of the name.
    **{
        f"not_concentrated/{quantity}": f"single runs at this dimension scatter widely around the "
        f"limit in {quantity}, which then describes none of them; use hf.Simulate"
        for quantity in ("test_loss", "train_loss", "overlap", "gram")
    },
    "no_closure": "the closure does not hold for this optimizer or data, so the curves are NaN; "
    "call hf.evolve outside jit and vmap to see why, or use hf.Limit",
    "unresolved": "the loss has fallen below what the flow resolves; use a smaller tolerance in "
    "float64, or hf.dmft.Closure",
    "near_edge": "an aligned outlier lies so close to the bulk that its alignment at this "
    "dimension can differ from the limit's by 0.1 or more; measure it with hf.Simulate",
    "at_edge": "the best setting lies at an end of those that were tried, so a better one may lie "
    "beyond; let the search extend",
    "one_run": "all seeds give one and the same run, so nothing measures their spread; give the "
    "task init= or minibatches",
    "blown_up": "most runs end at over ten times the risk at which they began; try smaller rates",
    "too_wide": "the first layer is not narrow beside the dimension, as the limit assumes; use "
    "hf.Simulate",
}
_NAMES = tuple(_MESSAGES)
_SHORT_NAMES = tuple(name.partition("/")[0] for name in _NAMES)


class Status(eqx.Module):
    """How a computation ended. It is a pytree of arrays, so it passes through `jit` and `vmap`.

    Read it with `ok`, `name` and `message`. `step` is the step at which the trouble began, or -1.
    A batched status, such as an ensemble's, has one entry per run and can be indexed.
    """

    code: Int[Array, "..."]
    step: Int[Array, "..."]

    @classmethod
    def of(cls, name: str = "ok", *, where: ArrayLike = True, step: ArrayLike = -1) -> "Status":
        """The status `name` wherever `where` holds, and "ok" elsewhere."""
        xp = numpy_for(where, step)
        code = xp.where(where, _NAMES.index(name), 0).astype(np.int32)
        return cls(code, xp.where(code > 0, step, -1).astype(np.int32))

    @classmethod
    def first(cls, statuses: Iterable["Status"]) -> "Status":
        """The first failure among any number."""
        return functools.reduce(cls.then, statuses, cls.of())

    def then(self, later: "Status") -> "Status":
        """The first failure of the two."""
        return jax.tree.map(functools.partial(numpy_for(self, later).where, self.ok), later, self)

    @property
    def ok(self) -> Bool[Array, "..."]:
        """Whether the computation succeeded."""
        return self.code == 0

    @property
    def name(self) -> Any:
        """The name as a string, or an array of strings for a batch. Not available under `jit`."""
        names = np.array(_SHORT_NAMES)[np.asarray(self.code)]
        return names if names.ndim else str(names)

    @property
    def message(self) -> str:
        """One sentence on the outcome; for a batch, the count of failures and the first of them."""
        codes, steps = np.ravel(self.code), np.ravel(self.step)
        failed = np.flatnonzero(codes)
        if not failed.size:
            return _MESSAGES["ok"]
        code, step = codes[failed[0]], steps[failed[0]]
        count = f"{failed.size} of {codes.size} failed, the first as " if codes.size > 1 else ""
        where = f" at step {step}" if step >= 0 else ""
        return f"{count}{_SHORT_NAMES[code]}{where}: {_MESSAGES[_NAMES[code]]}"

    def raise_if_failed(self, what: str) -> None:
        """Raise a `RuntimeError` that names `what` unless every entry is ok. Not under `jit`."""
        if np.any(self.code):
            raise RuntimeError(f"{what} failed ({self.message}).")

    def __getitem__(self, index: Any) -> "Status":
        return Status(self.code[index], self.step[index])

    def __bool__(self) -> bool:
        return not np.any(self.code)

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.code, jax.Array | np.ndarray):
            return "Status(...)"
        return "Status(ok)" if self else f"Status({self.message})"


def earliest(*statuses: Status) -> Status:
    """The failure that came first among single or batched statuses; at one step, the first listed.

    Any other failure outranks a lack of concentration, which leaves some quantities usable.
    """
    xp = numpy_for(statuses)
    codes = xp.concatenate([status.code.ravel() for status in statuses])
    steps = xp.concatenate([status.step.ravel() for status in statuses])
    ranks = xp.array([{"ok": 2, "not_concentrated": 1}.get(name, 0) for name in _SHORT_NAMES])
    first = xp.lexsort((steps, ranks[codes]))[0]
    return Status(xp.asarray(codes[first]), xp.asarray(steps[first]))


def status_within(tree: PyTree) -> Status:
    """The first failure among the single statuses in a pytree, such as an optimizer's state."""
    return Status.first(node for node in nodes_of(tree, Status) if node.code.ndim == 0)


class Estimate(NamedTuple):
    """A mean and its standard error. `f"{estimate:.2f}"` gives `0.51 ± 0.02`."""

    mean: Any
    error: Any

    @classmethod
    def of(cls, values: Numbers) -> "Estimate":
        """From independent values along axis 0. One has a NaN error, and none a NaN mean too."""
        values = np.asarray(values, float)
        unknown = np.full(values.shape[1:], np.nan)[()]
        count = len(values)
        error = values.std(0, ddof=1) / count**0.5 if count > 1 else unknown
        return cls(values.mean(0) if count else unknown, error)

    def columns(self, name: str) -> dict[str, Any]:
        """`name` and `name_error`, for a table's row, `study.summary` or `study.arrays`."""
        return {name: self.mean, f"{name}_error": self.error}

    def __format__(self, spec: str) -> str:
        error = f" ± {self.error:{spec.lstrip('+')}}" if np.isfinite(self.error) else ""
        return f"{self.mean:{spec}}{error}"


class AbstractResult(eqx.Module):
    """Base of result modules. Its `repr` shows small values in full and large ones by shape."""

    def __repr__(self) -> str:
        shown = [field.name for field in dataclasses.fields(self) if field.repr]
        return listing(self, [f"{name}={_describe(getattr(self, name))}" for name in shown])


def listing(module: object, lines: Iterable[str]) -> str:
    """A `repr` with one entry on each line."""
    body = "".join(f"\n{line}," for line in lines).replace("\n", "\n  ")
    return f"{type(module).__name__}({body}\n)"


def _describe(value: object) -> str:
    if isinstance(value, jax.Array | np.ndarray) and not is_traced(value):
        if value.ndim <= 1 and value.size <= 8 and jnp.issubdtype(value.dtype, jnp.floating):
            text = ", ".join(f"{entry:.6g}" for entry in np.ravel(value).tolist())
            return f"[{text}]" if value.ndim else text
        if value.ndim <= 1 and value.size <= 8 and isinstance(value.dtype, np.dtype):
            return str(value.tolist())
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, Estimate):
        return f"Estimate({_describe(value.mean)} ± {_describe(value.error)})"
    if isinstance(value, enum.Enum):
        return repr(value.value)
    if isinstance(value, Status | AbstractResult | str):
        return repr(value)
    return eqx.tree_pformat(value)
