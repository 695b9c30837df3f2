"""What a model's parameters are. Every driver and instrument asks here.

A parameter is a floating array, or a Python float outside any Equinox module. Three things differ:

- State is no parameter: a Flax NNX leaf outside an `nnx.Param`, Flax Linen's `batch_stats`, and an
  `eqx.nn.State`.
- An NNX variable that several modules share is one parameter, stored under its first path.
- A complex entry is two real parameters, so the direction of ascent is the conjugate of `jax.grad`.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .patterns import Selection, select_names
from .trees import flatten_named, is_nnx, is_variable, named_leaves, nodes_of

Ties = tuple[tuple[int, int], ...]
"""Pairs of positions among a model's NNX variables: a repeat, and the variable that it repeats."""

Changes = dict[str, Array]
"""The new values of those of a model's arrays that a call has changed, by path."""

_DROPPED_STATE = (
    "The model has an eqx.nn.BatchNorm in training mode, or another layer that updates an "
    "eqx.nn.State, and the new state would be lost. Give hf.Task or hf.train the pair (network, "
    "state), and let the objective of hf.train return (loss, (network, new_state)). Elsewhere, use "
    "eqx.nn.inference_mode(model)."
)


class Rebuild(eqx.Module):
    """Maps parameters to a model of the user's type. `split_parameters` makes one.

    JAX unties shared NNX variables whenever a model crosses `jit`, `vmap` or `jax.tree.map`. So
    pass the parameters and this object across, and call it on the other side.

    Attributes:
        fixed: The model without its parameters.
    """

    fixed: PyTree
    ties: Ties = eqx.field(static=True)

    def __call__(self, parameters: PyTree) -> PyTree:
        return _tie(eqx.combine(parameters, self.fixed), self.ties)

    @property
    def state(self) -> dict[str, Array]:
        """The arrays that a call may change, such as batch statistics and random counters."""
        names, leaves, _ = flatten_named(self.fixed)
        flagged = zip(names, leaves, _state_flags(self.fixed))
        return {name: leaf for name, leaf, is_state in flagged if is_state and eqx.is_array(leaf)}

    @property
    def arrays(self) -> PyTree:
        """`fixed` without its settings, which a compiled loop can carry."""
        return eqx.filter(self.fixed, eqx.is_array)

    def with_arrays(self, arrays: PyTree) -> "Rebuild":
        """The same map, to models with other `arrays`."""
        return Rebuild(eqx.combine(arrays, self.fixed), self.ties)

    def call(
        self, function: Callable[[PyTree], tuple[PyTree, PyTree]], parameters: PyTree
    ) -> tuple[PyTree, Changes]:
        """`function(model)` gives a value and the model after it. This gives what has changed."""
        model = self(parameters)
        before = dict(zip(*flatten_named(model)[:2]))
        value, returned = function(model)
        try:
            after = dict(zip(*flatten_named(returned)[:2]))
        except ValueError as error:  # Equinox spends a State when it makes the next one.
            raise ValueError(_DROPPED_STATE) from error
        # Flax NNX adds what a call sows to the model itself, and that is not state.
        strays = set(before) - set(after) if returned is model else set(before) ^ set(after)
        changes = {name: x for name, x in after.items() if x is not before.get(name, x)}
        strays |= {name for name in changes if _is_other_setting(before[name], after[name])}
        if strays:
            raise ValueError(
                f"The model that comes back differs in {min(strays)!r}, but only arrays can change "
                "from step to step. Start it as one, such as jnp.zeros((), int) for a counter."
            )
        if not changes and not all(x.inference for x in nodes_of(model, eqx.nn.BatchNorm)):
            raise ValueError(_DROPPED_STATE)
        return value, {name: x for name, x in changes.items() if eqx.is_array(before[name])}

    def changed_by(self, call: Callable[[PyTree], object], parameters: PyTree) -> list[str]:
        """The names in `state` that `call(model)` changes. The call is only traced."""

        def names(rebuild: Rebuild, parameters: PyTree) -> list[str]:
            changes = rebuild.call(lambda model: (call(model), model), parameters)[1]
            return [name for name in changes if name in rebuild.state]

        may_change = self.state or nodes_of(self.fixed, eqx.nn.BatchNorm)
        return eqx.filter_eval_shape(names, self, parameters) if may_change else []


def split_parameters(
    model: PyTree, trainable: Selection = None, *, option: str = "trainable"
) -> tuple[PyTree, Rebuild]:
    """The model with `None` in place of all but its parameters, and the way back.

    Args:
        model: Any pytree.
        trainable: Paths with optional shell wildcards, or a test on the path, that narrow the
            parameters down. Any path of a shared variable selects it. A leaf of state is selected
            only by its exact path.
        option: What the caller's own signature calls `trainable`, for messages.
    """
    ties = _ties(model)
    model = _with_arrays(model)
    named_leaves(eqx.filter(model, eqx.is_inexact_array))  # Refuses two leaves of one name.
    names, leaves, structure = flatten_named(model)
    floating = [name for name, leaf in zip(names, leaves) if eqx.is_inexact_array(leaf)]
    state = {name for name, flag in zip(names, _state_flags(model)) if flag}
    if trainable is not None and not callable(trainable):
        state -= {trainable} if isinstance(trainable, str) else set(trainable)
    chosen = set(select_names(option, trainable, floating, "leaf")) - state
    first_names = jax.tree.leaves(_tie(structure.unflatten(names), ties))
    chosen = {first for name, first in zip(names, first_names) if name in chosen}
    if not chosen:
        raise ValueError(
            "There is nothing to train or to differentiate in: the model holds no floating array "
            f"that is a parameter{'' if trainable is None else f' and passes {option}'}."
            + (" Batch statistics and NNX leaves outside an nnx.Param are not." if state else "")
        )
    mask = [name in chosen and eqx.is_inexact_array(leaf) for name, leaf in zip(names, leaves)]
    repeats = [name != first for name, first in zip(names, first_names)]
    parameters = [leaf if moves else None for leaf, moves in zip(leaves, mask)]
    fixed = [None if a or b else leaf for leaf, a, b in zip(leaves, mask, repeats)]
    return structure.unflatten(parameters), Rebuild(structure.unflatten(fixed), ties)


def changed(tree: PyTree, changes: Changes) -> PyTree:
    """The parameters or the fixed arrays of a model, with those of the changes that are theirs."""

    def renewed(name: str, old: Array) -> Array:
        if name not in changes:
            return old
        new, is_float = jnp.asarray(changes[name]), eqx.is_inexact_array(old)
        if new.shape != old.shape or (eqx.is_inexact_array(new) and not is_float):
            raise ValueError(
                f"The model's {name!r} starts as {old.dtype}{list(old.shape)}, but comes back as "
                f"{new.dtype}{list(new.shape)}. Start it with that type and shape."
            )
        # A batch that the optimizer skips must not leave NaN in the running statistics.
        new = jnp.where(jnp.isfinite(new), new, old) if is_float else new
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    if not changes:
        return tree
    names, leaves, structure = flatten_named(tree)
    return structure.unflatten(map(renewed, names, leaves))


def _is_other_setting(setting: object, returned: object) -> bool:
    """A transformation hands a Python number back as an array, whose value cannot be compared."""
    return not eqx.is_array(setting) and not eqx.is_array(returned) and setting != returned


def tied_like(model: PyTree, template: PyTree) -> PyTree:
    """`model` with the shared variables of `template`, which a copy or a file has lost."""
    ties = _ties(template)
    same = ties and flatten_named(model)[0] == flatten_named(template)[0]
    return _tie(model, ties) if same else model


def value_and_gradient(
    function: Callable[[PyTree], Array], parameters: PyTree
) -> tuple[Array, PyTree]:
    """The value and the direction of steepest ascent, which is what an optimizer expects."""
    value, gradient = jax.value_and_grad(function)(parameters)
    return value, ascent(gradient)


def ascent(gradient: PyTree) -> PyTree:
    """The direction of steepest ascent, from what `jax.grad` gives."""
    return jax.tree.map(lambda x: x.conj() if jnp.iscomplexobj(x) else x, gradient)


def as_real(parameters: PyTree) -> PyTree:
    """Each complex leaf as its real and imaginary parts, stacked on a new first axis."""

    def split(x: Array) -> Array:
        return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x

    return jax.tree.map(split, parameters)


def from_real(real: PyTree, like: PyTree) -> PyTree:
    """The inverse of `as_real`. `like` tells which leaves were complex."""

    def join(x: Array, old: Array) -> Array:
        return jax.lax.complex(x[0], x[1]) if jnp.iscomplexobj(old) else x

    return jax.tree.map(join, real, like)


def _with_arrays(model: PyTree) -> PyTree:
    """A Python float is a setting inside a module, such as a dropout rate, but not outside."""

    def convert(leaf: Any, kinds: tuple[type, ...]) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            return jnp.asarray(leaf) if eqx.is_inexact_array(leaf) else leaf
        return jnp.asarray(leaf, type(leaf)) if isinstance(leaf, kinds) else leaf

    outside = functools.partial(convert, kinds=(float, complex))
    model = jax.tree.map(outside, model, is_leaf=lambda node: isinstance(node, eqx.Module))
    return jax.tree.map(functools.partial(convert, kinds=()), model)


def _state_flags(node: PyTree, is_state: bool = False) -> list[bool]:
    """Whether each leaf is state, in flattening order."""
    if is_variable(node) or isinstance(node, eqx.nn.State | eqx.nn.StateIndex):
        return [not is_nnx(node, "Param")] * len(jax.tree.leaves(node))
    if jax.tree_util.all_leaves([node]):
        return [is_state]
    is_state = is_state or is_nnx(node, "Module")
    statistics = (jax.tree_util.DictKey("batch_stats"),)
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [
        flag
        for key, child in children
        for flag in _state_flags(child, is_state or key == statistics)
    ]


def _ties(model: PyTree) -> Ties:
    variables = filter(is_variable, jax.tree.leaves(model, is_leaf=is_variable))
    seen: dict[int, int] = {}
    pairs = [(i, seen.setdefault(id(variable), i)) for i, variable in enumerate(variables)]
    return tuple((repeat, first) for repeat, first in pairs if repeat != first)


def _tie(model: PyTree, ties: Ties) -> PyTree:
    if not ties:
        return model
    nodes, structure = jax.tree.flatten(model, is_leaf=is_variable)
    places = [place for place, node in enumerate(nodes) if is_variable(node)]
    for repeat, first in ties:
        nodes[places[repeat]] = nodes[places[first]]
    return jax.tree.unflatten(structure, nodes)
