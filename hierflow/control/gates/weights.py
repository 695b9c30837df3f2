"""Which weights a step moves."""

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..._core.parameters import Rebuild, split_parameters
from ..._core.patterns import Selection, select_names
from ..._core.trees import flatten_named

Blocks = Mapping[str, Selection] | Sequence[str] | None


class AbstractWrapper(eqx.Module):
    """A model whose weights are its `params` alone, in the tree that its optimizer knows."""

    params: eqx.AbstractVar[PyTree]


class Weights(eqx.Module):
    """A model as a function of its parameters, which `split_parameters` decides. Make it outside
    `jit`, where shared variables can still be seen."""

    parameters: PyTree
    rebuild: Rebuild
    wrapper: AbstractWrapper | None

    @classmethod
    def of(cls, model: PyTree) -> "Weights":
        """The weights of a model, or of the `params` of a wrapper."""
        if not isinstance(model, AbstractWrapper):
            return cls(*split_parameters(model), None)
        return cls(*split_parameters(model.params), _with_params(model, None))

    def model(self, changed: PyTree = None) -> PyTree:
        """The model, with the leaves that `changed` holds in place of its own."""
        parameters = self.parameters if changed is None else eqx.combine(changed, self.parameters)
        model = self.rebuild(parameters)
        return model if self.wrapper is None else _with_params(self.wrapper, model)

    def names(self, selection: Selection = None) -> tuple[str, ...]:
        """The paths of the weights that pass a filter. A pattern that matches none is an error."""
        names = flatten_named(self.parameters)[0]
        if not (chosen := select_names("The weight filter", selection, names, "weight")):
            raise ValueError(f"No weight passes the filter {selection!r}.")
        return tuple(chosen)

    def moved(self, direction: PyTree, eta: Array | np.ndarray) -> "Weights":
        """A copy at `parameters + eta * direction`; the original is never touched."""

        def add(change: Array | None, weight: Array) -> Array:
            return weight if change is None else weight + eta.astype(change.dtype) * change

        parameters = jax.tree.map(add, direction, self.parameters, is_leaf=lambda x: x is None)
        return Weights(parameters, self.rebuild, self.wrapper)


def _with_params(wrapper: AbstractWrapper, params: PyTree) -> AbstractWrapper:
    return eqx.tree_at(lambda w: w.params, wrapper, params, is_leaf=lambda node: node is None)


def block_members(
    weights: Weights, names: Sequence[str], blocks: Blocks
) -> tuple[list[str], np.ndarray]:
    """The labels of the blocks, and which of `names` each holds, after a first row for them all."""
    groups: dict[str, Sequence[str]]
    if blocks == "layers":
        layers = {name: name.rpartition(".")[0] or name for name in names}
        groups = {layer: [n for n in names if layers[n] == layer] for layer in layers.values()}
    elif isinstance(blocks, Mapping):
        groups = {label: weights.names(rule) for label, rule in blocks.items()}
    else:
        patterns = [blocks] if isinstance(blocks, str) else blocks or ()
        groups = {pattern: weights.names(pattern) for pattern in patterns}
    rows = [[name in group for name in names] for group in map(set, [names, *groups.values()])]
    return list(groups), np.array(rows)


def only(tree: PyTree, member: Array) -> PyTree:
    """`tree` with zeros in the leaves that are not in one row of `block_members`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [jnp.where(kept, x, 0) for kept, x in zip(member, leaves)])


def keep(tree: PyTree, names: Sequence[str]) -> PyTree:
    """`tree` with `None` in place of every leaf that is not named."""
    wanted, (paths, leaves, structure) = set(names), flatten_named(tree)
    return structure.unflatten(x if path in wanted else None for path, x in zip(paths, leaves))
