"""A model's first-order expansion about its start: the same network with its features frozen."""

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._core.parameters import Changes, Rebuild, changed
from .._core.tangents import jvp
from .._core.trees import named_leaves
from .calling import Call


class Linearised(eqx.Module):
    """`f(w0, x) + J(w0, x) (w - w0)`, the model of `task.linearised()`.

    It is called like the original in inference mode, on one example, or on a batch if the original
    takes one. Running statistics count among `w`, so they are those of the expansion itself.

    Attributes:
        parameters: The present `w`, in the tree of the original's parameters.
        start: `w0` by path, with the running statistics that the network has at `w0`.
    """

    rebuild: Rebuild
    start: dict[str, Array]
    call: Call
    parameters: PyTree

    @property
    def network(self) -> PyTree:
        """The original model at the present weights."""
        return self.rebuild(self.parameters)

    def __call__(self, x: PyTree) -> PyTree:
        if not self.call.by_example:
            return self.on_batch(x, jax.random.key(0), False)[0]
        batch = jax.tree.map(lambda leaf: leaf[None], x)
        return jax.tree.map(lambda leaf: leaf[0], self.on_batch(batch, jax.random.key(0), False)[0])

    def on_batch(self, x: PyTree, key: PRNGKeyArray, training: bool) -> tuple[PyTree, Changes]:
        """As `Call`. The changes are named for the parameters, and for `expansion_about`."""

        def at(values: dict[str, Array]) -> tuple[PyTree, Changes]:
            rebuild = self.rebuild.with_arrays(changed(self.rebuild.arrays, values))
            return self.call(rebuild, changed(self.parameters, values), x, key, training)

        def expanded(value: Array, slope: Array) -> Array:
            return value + slope if eqx.is_inexact_array(value) else value

        now = _moving(self.parameters, self.rebuild)
        way = {name: now[name] - origin for name, origin in self.start.items()}
        at_start, slopes = jvp(at, [self.start], [way])
        outputs, changes = jax.tree.map(expanded, at_start, slopes)
        named = {f"now.{name}": value for name, value in changes.items()}
        return outputs, changes | named | {f"start.{name}": x for name, x in at_start[1].items()}


def expansion_about(parameters: PyTree, rebuild: Rebuild) -> dict[str, PyTree]:
    """The fixed arrays of a run that is linearised about these parameters."""
    return {"now": rebuild.arrays, "start": _moving(parameters, rebuild)}


def _moving(parameters: PyTree, rebuild: Rebuild) -> dict[str, Array]:
    state = {name: x for name, x in rebuild.state.items() if eqx.is_inexact_array(x)}
    return named_leaves(parameters) | state
