"""Splitting a model into the matrix `W` that reads the input, and a head that reads `h = W x`.

The lazy matrix and the theory need this form. A model has it if its traced program touches `W` and
`x` only linearly until it multiplies them, and if the identity in place of `W` then turns the model
into a function of `h`. The first test holds for all weights, so a constraint that sets in during
training cannot slip through.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..._core.checks import is_traced
from ..._core.linalg import dot
from ..._core.parameters import Rebuild
from ..._core.polynomials import only_multiplied
from ..._core.tracing import exact_products, jit_anew
from ...models import ThreeLayer

FirstLayer = Callable[[PyTree], Array | tuple[Array, ...]]

_CHECKED_INPUTS = 8
_ROUNDINGS_ALLOWED = 256
_MOST_GUESSES = 6
"""Arrays that are tried as blocks of `W`, in every combination, when the user names none."""


class Reader(eqx.Module):
    """Where the rows of `W` lie among a model's parameters.

    Attributes:
        places: The position of each block of rows among the leaves, absent ones included.
        shapes: The shape of each block without the axis that runs over the input.
        transposed: Whether that axis is the first, as in Flax, and not the last.
        gain: The model's output is the head's at `gain * W x`. It is one, unless the model divides
            by the length of its input or by the root of that.
    """

    places: tuple[int, ...] = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    transposed: bool = eqx.field(static=True, default=False)
    gain: float = eqx.field(static=True, default=1.0)

    @property
    def width(self) -> int:
        """The number `m` of rows."""
        return sum(map(math.prod, self.shapes))

    def split(self, parameters: PyTree) -> tuple[Float[Array, "m d"], PyTree]:
        """`W`, and the parameters without it."""
        leaves, structure = _flatten(parameters)
        blocks = [jnp.moveaxis(leaves[place], self._input_axis, -1) for place in self.places]
        weights = jnp.concatenate([block.reshape(-1, block.shape[-1]) for block in blocks])
        head = [None if place in self.places else leaf for place, leaf in enumerate(leaves)]
        return weights, structure.unflatten(head)

    def join(self, weights: Float[Array, "m columns"], head: PyTree) -> PyTree:
        """The inverse of `split`, for any number of columns."""
        leaves, structure = _flatten(head)
        ends = list(itertools.accumulate(map(math.prod, self.shapes)))
        for place, shape, rows in zip(self.places, self.shapes, jnp.split(weights, ends[:-1])):
            block = rows.reshape(*shape, weights.shape[1])
            leaves[place] = jnp.moveaxis(block, -1, self._input_axis)
        return structure.unflatten(leaves)

    def output(self, rebuild: Callable, head: PyTree, h: Float[Array, " m"]) -> PyTree:
        """The model's output on an input with `W x = h`."""
        with exact_products():
            return rebuild(self.join(jnp.eye(len(h), dtype=h.dtype), head))(self.gain * h)

    @property
    def _input_axis(self) -> int:
        return 0 if self.transposed else -1


def named_places(
    parameters: PyTree, rebuild: Rebuild, first_layer: FirstLayer | tuple[int, ...] | None
) -> tuple[int, ...] | None:
    """The positions among the leaves of the arrays that `first_layer` picks from the model.

    Without `first_layer`, those of a `ThreeLayer`'s or an MLP's first layer, if it is trained.
    """
    if isinstance(first_layer, tuple):  # As a stored task has them.
        return first_layer
    # Copies tell apart two leaves that hold the same array.
    leaves, structure = _flatten(jax.tree.map(jnp.copy, parameters))
    model = rebuild(structure.unflatten(leaves))
    picked = jax.tree.leaves((first_layer or _usual_first_layer)(model))
    places = [place for block in picked for place, leaf in enumerate(leaves) if leaf is block]
    if picked and len(set(places)) == len(picked):
        return tuple(places)
    if first_layer is None:
        return None
    raise ValueError(
        "first_layer must return distinct trainable arrays of the model itself, as in "
        "lambda m: m.layers[0].weight, and not a slice, product or transpose of one. To hold the "
        "first layer fixed, give it optax.set_to_zero() in the optimizer."
    )


def input_sizes(parameters: PyTree, rebuild: Rebuild, places: tuple[int, ...] | None) -> list[int]:
    """The lengths that an input could have: those of the axes of the first layer, or of any."""
    leaves = _flatten(parameters)[0]
    arrays = [leaves[place] for place in places] if places else jax.tree.leaves((leaves, rebuild))
    sizes = [size for array in arrays for size in reversed(getattr(array, "shape", ()))]
    return list(dict.fromkeys(sizes))


def find_reader(
    parameters: PyTree, rebuild: Rebuild, places: tuple[int, ...] | None, x: jax.ShapeDtypeStruct
) -> Reader | None:
    """The model's first layer, at `places` or else anywhere, if the model has the form `W x`."""
    if x.dtype not in (jnp.float32, jnp.float64):
        return None
    leaves = _flatten(parameters)[0]
    present = [place for place, leaf in enumerate(leaves) if leaf is not None]
    program = jax.make_jaxpr(lambda parameters, x: rebuild(parameters)(x))(parameters, x).jaxpr
    for reader in _candidates(leaves, places, x):
        blocks = [present.index(place) for place in reader.places]
        if only_multiplied(program, blocks, [len(present)]):
            # The test is on random weights, so it needs no values of traced ones.
            with jax.core.eval_context():
                gain = _gain(reader, parameters, rebuild, x)
            if gain is not None:
                return Reader(reader.places, reader.shapes, reader.transposed, gain)
    return None


def _candidates(
    leaves: list, places: tuple[int, ...] | None, x: jax.ShapeDtypeStruct
) -> Iterator[Reader]:
    for transposed, axis in ((False, -1), (True, 0)):
        fitting = [
            place
            for place, leaf in enumerate(leaves)
            if leaf is not None
            and leaf.ndim
            and (leaf.shape[axis], leaf.dtype) == (x.size, x.dtype)
        ]
        if places:
            choices = [places] if set(places) <= set(fitting) else []
        else:
            few = fitting[:_MOST_GUESSES]
            choices = [c for n in range(len(few)) for c in itertools.combinations(few, n + 1)]
        for chosen in choices:
            rows = slice(1, None) if transposed else slice(-1)
            yield Reader(chosen, tuple(leaves[place].shape[rows] for place in chosen), transposed)


def _gain(
    reader: Reader, parameters: PyTree, rebuild: Rebuild, x: jax.ShapeDtypeStruct
) -> float | None:
    """The gain at which the head reproduces the model, if there is one."""
    generator = np.random.default_rng(0)

    def random_like(leaf: Array) -> np.ndarray:
        # Entries of this size keep preactivations of order one, where links do not saturate.
        size = max(leaf.shape, default=1) ** -0.5
        return np.asarray(size * generator.uniform(-1, 2, leaf.shape), leaf.dtype)

    parameters = jax.tree.map(random_like, parameters)
    rebuild = jax.tree.map(lambda leaf: random_like(leaf) if is_traced(leaf) else leaf, rebuild)
    inputs = generator.normal(size=(_CHECKED_INPUTS, *x.shape)).astype(x.dtype)
    gains = (1.0, math.sqrt(reader.width / x.size), reader.width / x.size)
    try:
        outputs = _both_outputs(reader, parameters, rebuild, inputs, np.array(gains, x.dtype))
    except Exception:  # Whatever the model raises, it does not take an input as short as `h`.
        return None
    own, through_h = map(np.asarray, outputs)
    finite = np.isfinite(own)
    slack = _ROUNDINGS_ALLOWED * np.finfo(x.dtype).eps * np.abs(own[finite]).max(initial=0)
    for gain, other in zip(gains, through_h):
        if finite.any() and other.shape == own.shape and np.allclose(other, own, 0, slack, True):
            return gain
    return None


@jit_anew
def _both_outputs(
    reader: Reader, parameters: PyTree, rebuild: Rebuild, inputs: Any, gains: Any
) -> tuple[Float[Array, " outputs"], Float[Array, "gains outputs"]]:
    weights, head = reader.split(parameters)
    h = dot(inputs.reshape(len(inputs), -1), weights.T)

    def flat(outputs: PyTree) -> Array:
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(outputs)])

    def through_h(gain: Array) -> Array:
        return flat(jax.vmap(lambda h: reader.output(rebuild, head, h))(gain * h))

    with jax.default_matmul_precision("highest"):
        return flat(jax.vmap(lambda x: rebuild(parameters)(x))(inputs)), jax.vmap(through_h)(gains)


def _usual_first_layer(model: PyTree) -> Array | tuple[Array, ...]:
    if isinstance(model, ThreeLayer):
        return model.V if model.U is None else (model.V, model.U)
    if isinstance(model, eqx.nn.MLP):
        return model.layers[0].weight
    if isinstance(model, eqx.nn.Linear):
        return model.weight
    return ()


def _flatten(tree: PyTree) -> tuple[list, jax.tree_util.PyTreeDef]:
    return jax.tree.flatten(tree, is_leaf=lambda node: node is None)
