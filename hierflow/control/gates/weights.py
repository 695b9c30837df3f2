"""Which weights a step moves."""

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..._core.parameters import Rebuild, split_parameters
from ..._core.patterns import Selection, select_names
from ..._core.trees import flatten_named, replaced

Blocks = Mapping[str, Selection] | Sequence[str] | None


class AbstractWrapper(eqx.Module):
    """A model whose weights are its `params` alone, in the tree that its optimizer knows."""

    params: eqx.AbstractVar[PyTree]


class Weights(eqx.Module):
    """A model as a function of its parameters, which `split_parameters` decides.

    Make it outside `jit`, where shared variables can still be seen.

    Attributes:
        names: The paths of the parameters that move.
    """

    parameters: PyTree
    rebuild: Rebuild
    wrapper: AbstractWrapper | None
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, model: PyTree, moving: Selection = None):
        is_wrapped = isinstance(model, AbstractWrapper)
        self.parameters, self.rebuild = split_parameters(model.params if is_wrapped else model)
        self.wrapper = replaced(model, params=None) if is_wrapped else None
        self.names = self._select(moving)

    def model(self, changed: PyTree = None) -> PyTree:
        """The model, with the leaves that `changed` holds in place of its own."""
        parameters = self.parameters if changed is None else eqx.combine(changed, self.parameters)
        model = self.rebuild(parameters)
        return model if self.wrapper is None else replaced(self.wrapper, params=model)

    def moving(self, tree: PyTree = None) -> PyTree:
        """The parameters, or a tree like them, with `None` for each one that does not move."""
        paths, leaves, structure = flatten_named(self.parameters if tree is None else tree)
        wanted = set(self.names)
        return structure.unflatten(x if path in wanted else None for path, x in zip(paths, leaves))

    def moved(self, direction: PyTree, eta: Array | np.ndarray) -> "Weights":
        """A copy at `parameters + eta * direction`; the original is never touched."""
        step = jax.tree.map(lambda change: eta.astype(change.dtype) * change, direction)
        return replaced(self, parameters=eqx.apply_updates(self.parameters, step))

    def blocks(self, blocks: Blocks) -> tuple[list[str], np.ndarray]:
        """The blocks' labels, and which of `names` each holds, after a first row for them all."""
        groups: dict[str, Sequence[str]]
        if blocks == "layers":
            layers = {name: name.rpartition(".")[0] or name for name in self.names}
            groups = {layer: [n for n in layers if layers[n] == layer] for layer in layers.values()}
        elif isinstance(blocks, Mapping):
            groups = {label: self._select(rule) for label, rule in blocks.items()}
        else:
            patterns = [blocks] if isinstance(blocks, str) else blocks or ()
            groups = {pattern: self._select(pattern) for pattern in patterns}
        members = [np.isin(self.names, group) for group in [self.names, *groups.values()]]
        return list(groups), np.array(members)

    def _select(self, selection: Selection) -> tuple[str, ...]:
        """The paths of the weights that pass a filter. A pattern that matches none is an error."""
        names = flatten_named(self.parameters)[0]
        if not (chosen := select_names("The weight filter", selection, names, "weight")):
            raise ValueError(f"No weight passes the filter {selection!r}.")
        return tuple(chosen)


def only(tree: PyTree, member: Array) -> PyTree:
    """`tree` with zeros in the leaves that are not in one row of `Weights.blocks`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [jnp.where(kept, x, 0) for kept, x in zip(member, leaves)])
