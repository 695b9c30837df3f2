"""Running an Equinox, Flax NNX or Flax Linen model with a hook around its submodules.

Each backend works on a throwaway copy, so the user's model is never touched. Flax is imported only
when a Flax model is given.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._core.trees import path_name

_HOOK, _LAYER = "hierflow_hook", "hierflow_layer"

Layer = Array | None
"""The position of a call in a scan over stacked weights."""
Call = Callable | None
"""The `call` of `attach`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    """`around(path, call, args, kwargs, layer)` replaces each call of a hooked submodule.

    `stacks` maps the hooked paths to their count of stacked layers, or to `None`; without it every
    submodule is hooked. A stack is given `arange(count)` beside its weights, so that the model's
    own scan tells each step its `layer`. Hooks compare by identity, so no inner `jit` reuses a
    trace that was made with another.
    """

    around: Callable[[str, Callable, tuple, dict, Layer], PyTree]
    stacks: Mapping[str, int | None] | None = None

    def wants(self, path: str) -> bool:
        return bool(path) and (self.stacks is None or path in self.stacks)

    def layers(self, path: str) -> Layer:
        count = (self.stacks or {}).get(path)
        return None if count is None else jnp.arange(count)


def split_model(model: PyTree, state: PyTree) -> tuple["Backend", PyTree, PyTree]:
    """The backend of a model, its weights, and the rest of its arrays."""
    homes = [cls.__module__ for cls in type(model).__mro__]
    if any(home.startswith("flax.linen") for home in homes):
        if not isinstance(state, Mapping) or "params" not in state:
            raise ValueError("A Linen module needs state=, the variables that its init returned.")
        rest = {name: collection for name, collection in state.items() if name != "params"}
        return Linen(model), state["params"], rest
    if any(home.startswith("flax.nnx") for home in homes):
        from flax import nnx

        if state is not None:
            raise ValueError("An NNX model holds its own state; leave state= out.")
        graph, *parts = nnx.split(model, nnx.Param, ...)
        # Rebuilding the variables keeps later in-place training out of this snapshot.
        params, rest = jax.tree.map(lambda leaf: leaf, parts)
        return NNX(graph), params, rest
    if isinstance(model, eqx.Module):
        return Equinox(), model, state
    raise TypeError(
        f"The model must be an Equinox, Flax NNX or Flax Linen module, not {type(model).__name__}. "
        "A plain function needs no adapter: let it call tap(site, h)."
    )


@dataclasses.dataclass(frozen=True)
class Equinox:
    """Replaces submodules by wrappers."""

    batched: ClassVar[bool] = False

    def run(self, params: PyTree, state: PyTree, x: PyTree, call: Call, hook: Hook) -> PyTree:
        model = _wrap_children(eqx.nn.inference_mode(params), (), hook)
        if state is None:
            return model(x) if call is None else call(model, x)
        # Equinox marks a state as used when it is set, so hand over a copy.
        state = jax.tree.map(lambda leaf: leaf, state)
        return model(x, state)[0] if call is None else call(model, x, state)


class _Wrapper(eqx.nn.StatefulLayer):
    _inner: Any
    _layer: Layer
    _path: str = eqx.field(static=True)
    _hook: Hook = eqx.field(static=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._hook.around(self._path, self._inner, args, kwargs, self._layer)

    def is_stateful(self) -> bool:
        return isinstance(self._inner, eqx.nn.StatefulLayer) and self._inner.is_stateful()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __getitem__(self, index: Any) -> Any:
        return self._inner[index]

    def __iter__(self) -> Any:
        return iter(self._inner)

    def __len__(self) -> int:
        return len(self._inner)

    def __bool__(self) -> bool:
        return bool(self._inner)


def _wrap_children(module: PyTree, prefix: tuple, hook: Hook) -> PyTree:
    def is_child(node: PyTree) -> bool:
        return node is not module and isinstance(node, eqx.Module)

    def wrap(keys: tuple, node: PyTree) -> Any:
        if not is_child(node):
            return node
        path, node = path_name(prefix + keys), _wrap_children(node, prefix + keys, hook)
        hooked = callable(node) and hook.wants(path)
        return _Wrapper(node, hook.layers(path), path, hook) if hooked else node

    return jax.tree.map_with_path(wrap, module, is_leaf=is_child)


@dataclasses.dataclass(frozen=True)
class NNX:
    """Gives submodules of a merged copy a subclass that calls the hook."""

    graph: Any
    batched: ClassVar[bool] = True

    def run(self, params: PyTree, state: PyTree, x: PyTree, call: Call, hook: Hook) -> PyTree:
        from flax import nnx

        model = nnx.merge(self.graph, params, state, copy=True)
        model.eval()
        for keys, node in list(nnx.iter_graph(model)):
            path = ".".join(map(str, keys))
            if isinstance(node, nnx.Module) and callable(node) and hook.wants(path):
                object.__setattr__(node, "__class__", _hooked_class(type(node)))
                setattr(node, _HOOK, functools.partial(hook.around, path))
                if (layers := hook.layers(path)) is not None:
                    setattr(node, _LAYER, nnx.Param(layers))
        return model(x) if call is None else call(model, x)


@functools.cache
def _hooked_class(base: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        layer = getattr(self, _LAYER)[...] if hasattr(self, _LAYER) else None
        original = functools.partial(base.__call__, self)
        return getattr(self, _HOOK)(original, args, kwargs, layer)

    return type(base.__name__, (base,), {"__call__": call})


@dataclasses.dataclass(frozen=True)
class Linen:
    """Intercepts the submodules' `__call__`."""

    module: Any
    batched: ClassVar[bool] = True

    def run(self, params: PyTree, state: PyTree, x: PyTree, call: Call, hook: Hook) -> PyTree:
        from flax import linen

        inside: set[str] = set()

        def intercept(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
            module = context.module
            is_call = context.method_name == "__call__" and module.scope is not None
            path = ".".join(module.path) if is_call else ""
            # A call to super() enters the same module a second time.
            if not hook.wants(path) or path in inside:
                return method(*args, **kwargs)
            inside.add(path)
            try:
                layer = module.get_variable("params", _LAYER)
                return hook.around(path, method, args, kwargs, layer)
            finally:
                inside.remove(path)

        for path in hook.stacks or ():
            if (layers := hook.layers(path)) is not None:
                params = _inserted(params, [*path.split("."), _LAYER], layers)
        # linen.jit would otherwise reuse a trace across hooks, and with the user's own calls.
        with _trace_context()(hook), linen.intercept_methods(intercept):
            return self.module.apply({"params": params, **state}, x, method=call)


Backend = Equinox | NNX | Linen
"""`run` gives the model's output on `x`, in inference mode where the framework has one."""


@functools.cache
def _trace_context() -> Any:
    return jax.make_user_context()


def _inserted(tree: Mapping, keys: list[str], value: Array) -> dict:
    head, *rest = keys
    return {**tree, head: _inserted(tree.get(head, {}), rest, value) if rest else value}
