"""Which leaves are matrices, and along which axes."""

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Literal

import equinox as eqx
import jax
import numpy as np
from equinox import nn
from jaxtyping import Array, Float, PyTree

from .._core.patterns import best_match, check_patterns
from .._core.trees import path_name
from .leaves import flatten

_CONVOLUTIONS = nn.Conv, nn.ConvTranspose
_DENSE = nn.Linear, nn.GRUCell, nn.LSTMCell
_OTHERS = nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm, nn.PReLU


@dataclasses.dataclass(frozen=True)
class Axes:
    """How to read a leaf as matrices, for `layout=`.

    The `inputs` axes merge into one side and the `outputs` axes into the other. Any other axis
    counts stacked matrices, and each of those is treated alone.

    Attributes:
        inputs: The axes that the layer sums over. Negative axes count from the end.
        outputs: The axes that the layer produces.
    """

    inputs: int | Sequence[int]
    outputs: int | Sequence[int]

    def __post_init__(self) -> None:
        for side in ("inputs", "outputs"):
            given = getattr(self, side)
            try:
                axes = tuple(map(operator.index, given if np.ndim(given) else [given]))
            except TypeError:
                raise TypeError(f"Axes.{side} must be integers, but it is {given!r}.") from None
            if not axes:
                raise ValueError(f"Axes.{side} must name at least one axis.")
            object.__setattr__(self, side, axes)


Entry = Axes | Literal["equinox", "flax", "vector"]
Layout = Entry | Mapping[str, Entry] | None


@dataclasses.dataclass(frozen=True)
class MatrixView:
    """A leaf seen as `count` matrices with `inputs` and `outputs` as their sides.

    `order` lists the leaf's axes as stack, short side, long side. `oriented` is false when no
    layout said which side is the input.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]
    count: int
    inputs: int
    outputs: int
    oriented: bool

    @property
    def sides(self) -> tuple[int, int]:
        """The short side and the long side."""
        return min(self.inputs, self.outputs), max(self.inputs, self.outputs)

    def to_stack(self, leaf: Array) -> Float[Array, "count short long"]:
        """The leaf as a stack of wide matrices."""
        return leaf.transpose(self.order).reshape(self.count, *self.sides)

    def from_stack(self, stack: Float[Array, "count short long"]) -> Array:
        """The inverse of `to_stack`."""
        moved = stack.reshape([self.shape[axis] for axis in self.order])
        return moved.transpose(np.argsort(self.order).tolist())


def check_layout(layout: Layout) -> None:
    """Refuse anything but a preset, an `Axes`, or a mapping from paths to those."""
    if layout is None:
        return
    for key, entry in layout.items() if isinstance(layout, Mapping) else [("", layout)]:
        named = isinstance(entry, str) and entry in ("equinox", "flax", "vector")
        if not isinstance(key, str) or not (named or isinstance(entry, Axes)):
            raise ValueError(
                'layout must be "equinox", "flax", "vector", an hf.optim.Axes, or a dict from '
                f"leaf paths to those, but it holds {f'{key!r}: ' if key != '' else ''}{entry!r}."
            )


def matrix_views(layout: Layout, tree: PyTree, wanted: Sequence[bool]) -> list[MatrixView | None]:
    """The view of each `wanted` leaf, or `None` where it is no matrix."""
    paths, leaves, _ = flatten(tree)
    entries: Mapping[str, Entry | None] = layout if isinstance(layout, Mapping) else {"*": layout}
    check_patterns("layout", set(entries) - {"*"}, paths, "leaf")
    shapes = {path: np.shape(leaf) for path, leaf in zip(paths, leaves) if eqx.is_array(leaf)}
    layers = _equinox_layers(tree, _CONVOLUTIONS + _DENSE + _OTHERS)
    convolutions = _equinox_layers(tree, _CONVOLUTIONS)  # Their type leaves nothing to guess.

    def view(path: str) -> MatrixView | None:
        shape, pattern = shapes.get(path, ()), best_match(entries, path)
        entry = (None if pattern is None else entries[pattern]) or convolutions.get(path)
        if 0 in shape or (len(shape) < 2 and not (isinstance(entry, Axes) and pattern == path)):
            return None
        if entry == "equinox":
            entry = layers.get(path, Axes(1, 0) if len(shape) == 2 else None)
        elif entry == "flax":
            entry = _flax_entry(path, shapes)
        if entry is None and len(shape) > 2:
            raise ValueError(
                f"The leaf {path!r} has shape {shape}, and the optimizer does not guess which axes "
                f"form its matrices. Say so with "
                f"layout={{{path!r}: hf.optim.Axes(inputs=..., outputs=...)}}"
                f"{', or use the preset equinox or flax' if layout is None else ''}, or leave it "
                f"to the vector optimizer with exclude=[{path!r}]."
            )
        return None if isinstance(entry, str) else _view(path, shape, entry)

    return [view(path) if want else None for path, want in zip(paths, wanted)]


def _view(path: str, shape: tuple[int, ...], axes: Axes | None) -> MatrixView:
    rank = len(shape)
    given = [np.ravel(side).tolist() for side in dataclasses.astuple(axes or Axes(1, 0))]
    inputs, outputs = ([axis % rank for axis in side if -rank <= axis < rank] for side in given)
    if len({*inputs, *outputs}) != len(given[0]) + len(given[1]):
        raise ValueError(
            f"layout gives {axes} to the leaf {path!r} of shape {shape}, but the axes must exist "
            "and be distinct."
        )
    stack = [axis for axis in range(rank) if axis not in inputs + outputs]

    def size(side: list[int]) -> int:
        return math.prod(shape[axis] for axis in side)

    short, long = sorted([inputs, outputs], key=lambda side: (size(side), side))
    order = (*stack, *short, *long)
    return MatrixView(shape, order, size(stack), size(inputs), size(outputs), axes is not None)


def _equinox_layers(tree: PyTree, kinds: tuple[type, ...]) -> dict[str, Entry]:
    """The entry of each leaf of such a layer. Axes count from the end, to allow stacks."""

    def known(node: object) -> bool:
        return isinstance(node, kinds)

    entries: dict[str, Entry] = {}
    for prefix, layer in jax.tree.leaves_with_path(tree, is_leaf=known):
        if not known(layer):
            continue
        weight: Entry = "vector"
        if isinstance(layer, _CONVOLUTIONS):
            first = -layer.num_spatial_dims - 1
            weight = Axes(range(first, 0), first - 1)
        elif isinstance(layer, _DENSE):
            weight = Axes(-1, -2)
        elif isinstance(layer, nn.Embedding):
            weight = Axes(-2, -1)
        for path, _ in jax.tree.leaves_with_path(layer):
            is_weight = path_name(path).startswith("weight")
            entries[path_name((*prefix, *path))] = weight if is_weight else "vector"
    return entries


def _flax_entry(path: str, shapes: Mapping[str, tuple[int, ...]]) -> Entry | None:
    """The entry that a leaf's name and its neighbours' shapes imply, since Flax stores no type."""
    *parents, name = path.split(".")
    shape = shapes[path]
    if name in ("bias", "scale"):
        return "vector"
    if len(shape) == 2:
        return Axes(0, 1)
    if name != "kernel":
        return None
    layer = parents[-1] if parents else ""
    query, out = (shapes.get(".".join([*parents[:-1], n, "kernel"]), ()) for n in ("query", "out"))
    if len(shape) == len(query) == len(out) == 3 and query[1:] == out[:2]:
        if layer in ("query", "key", "value"):
            return Axes(0, (1, 2))
        if layer == "out":
            return Axes((0, 1), 2)
    # A bias with one axis shows that only the last axis is an output, and that nothing is stacked.
    bias = shapes.get(".".join([*parents, "bias"]))
    if bias == shape[-1:] or (bias is None and "conv" in layer.lower()):
        return Axes(range(len(shape) - 1), -1)
    return None
