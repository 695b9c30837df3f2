"""Pytrees as safetensors files: arrays by tree path, and the structure as JSON. Nothing is pickled.

Containers, named tuples, dataclasses (Equinox modules among them), enumerations and importable
functions describe themselves. Any other node, such as a lambda or a Flax NNX module, comes back
only with the help of a template that has the same node in the same place.

A record outlives changes to hierflow. `stored_names` finds a class that has moved. A field that the
class has gained takes its default, and a class may convert older fields in a static method
`_upgrade_stored(fields)`. If the class is gone, or the fields still differ, it opens as a dict.
"""

import dataclasses
import enum
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..._core.files import load_tensors, save_tensors
from ..._core.parameters import tied_like
from ..._core.trees import stored_name
from ..devices import to_host
from ..specs import source_digest, spec_of
from .stored_names import find

VERSION = 2  # Version 1 had no checksum.
_ABSENT: Any = object()


class TemplateNeeded(TypeError):
    """Part of a stored tree cannot be rebuilt from the file alone."""


class Outdated(LookupError):
    """A stored tree holds a record or a function that this hierflow no longer has."""


@dataclasses.dataclass(frozen=True)
class Packed:
    """A tree on the host, ready to be written."""

    structure: Any
    tensors: dict[str, np.ndarray]
    extra: dict[str, Any]

    @classmethod
    def of(cls, tree: PyTree, **extra: Any) -> "Packed":
        """Pack `tree`. Every process must call this, since it gathers sharded arrays."""
        tensors: dict[str, np.ndarray] = {}
        return cls(_pack(tree, "", tensors), tensors, extra)

    @classmethod
    def load(cls, path: Path, kind: str) -> "Packed":
        """Read a file that `save` wrote."""
        tensors, metadata, _ = load_tensors(path, kind=kind, newest=VERSION)
        return cls(metadata.pop("structure"), tensors, metadata)

    def save(self, path: Path, kind: str) -> None:
        """Write atomically."""
        metadata = {"structure": self.structure, **self.extra}
        save_tensors(path, self.tensors, kind=kind, version=VERSION, metadata=metadata)

    def unpack(
        self,
        like: PyTree = _ABSENT,
        *,
        as_numpy: bool = False,
        trusted: bool = False,
        whole: bool = False,
    ) -> Any:
        """The tree again.

        Args:
            like: A template for the nodes that do not describe themselves.
            as_numpy: Applies to the arrays that are not inside a module.
            trusted: Whether any module or file that the tree names may be imported.
            whole: Raise `Outdated` where a record would otherwise open as a dict.
        """
        tree = _Unpacker(self.tensors, trusted, whole).node(self.structure, like, as_numpy)
        return tied_like(tree, like)


@dataclasses.dataclass(frozen=True)
class _Unpacker:
    """Rebuilds the nodes of a stored structure. The fields are as in `Packed.unpack`."""

    tensors: dict[str, np.ndarray]
    trusted: bool
    whole: bool

    def node(self, node: Any, like: PyTree, as_numpy: bool = False) -> Any:
        if not isinstance(node, dict):
            return node
        match node["type"]:
            case "array":
                return _unpack_array(node, self.tensors[node["tensor"]], as_numpy)
            case "strings":
                return np.array(node["items"], dtype=str).reshape(node["shape"])
            case "dtype":
                return jnp.dtype(node["name"])
            case "path":
                return Path(node["name"])
            case "list" | "tuple":
                fits = isinstance(like, list | tuple) and len(like) == len(node["items"])
                likes = like if fits else [_ABSENT] * len(node["items"])
                items = [self.node(*pair, as_numpy) for pair in zip(node["items"], likes)]
                return items if node["type"] == "list" else tuple(items)
            case "dict":
                likes = like if isinstance(like, Mapping) else {}
                pairs = [(self.node(key, _ABSENT), item) for key, item in node["items"]]
                return {k: self.node(v, likes.get(k, _ABSENT), as_numpy) for k, v in pairs}
            case "enum":
                members = getattr(self._class_of(node, like), "__members__", {})
                name = node["member"]
                return members[name] if name in members else self._outdated(name)
            case "record":
                return self._record(node, like)
            case "named":
                return self._named(node, like)
            case _:
                return self._opaque(node, like)

    def _record(self, node: dict[str, Any], like: PyTree) -> Any:
        cls = self._class_of(node, like)
        stored = {n: self.node(x, getattr(like, n, _ABSENT)) for n, x in node["fields"].items()}
        if cls is None:
            return self._outdated(stored)
        fields = cls._upgrade_stored(dict(stored)) if hasattr(cls, "_upgrade_stored") else stored
        fields, names = _defaults(cls) | fields, _field_names(cls) or ()
        if set(names) != set(fields):
            if cls.__module__.partition(".")[0] == "hierflow":
                return self._outdated(stored)
            raise ValueError(f"{node['class']} was stored with other fields than it has now.")
        if issubclass(cls, tuple):
            return tuple.__new__(cls, [fields[name] for name in names])
        record = object.__new__(cls)  # As in unflattening a pytree, `__init__` must not run.
        for name, value in fields.items():
            object.__setattr__(record, name, value)
        return record

    def _named(self, node: dict[str, Any], like: PyTree) -> Any:
        same_name = _label(like) == node["class"]
        if same_name and spec_of(like) in (None, node["spec"]):
            return like
        try:
            found = find(node["spec"], self.trusted)
        except (ImportError, OSError, ValueError) as error:
            if same_name:  # The same function, in a file that has moved or may not be run.
                return like
            raise _needs_template(node, f" ({error})") from error
        if found is None:
            return like if same_name else self._outdated(node["spec"])
        if node["source"] not in (None, source_digest(node["spec"])):
            message = f"The file of {node['spec']} has changed since it was stored."
            warnings.warn(message, stacklevel=2)
        return found

    def _opaque(self, node: dict[str, Any], like: PyTree) -> Any:
        if _label(like) != node["class"]:
            raise _needs_template(node)
        if node["leaves"] is None:
            return like
        pairs, structure = jax.tree.flatten_with_path(like)
        names = [stored_name(path) for path, _ in pairs]
        if unmatched := sorted(set(names) ^ set(node["leaves"])):
            raise TemplateNeeded(f"The template and the stored tree differ at {unmatched}.")
        leaves = [self.node(node["leaves"][n], leaf) for n, (_, leaf) in zip(names, pairs)]
        return jax.tree.unflatten(structure, leaves)

    def _class_of(self, node: dict[str, Any], like: PyTree) -> Any:
        """The class, or `None` if it was one of hierflow's and is gone."""
        if _label(like) == node["class"]:
            return type(like)
        if node["spec"] is None:
            raise _needs_template(node)
        try:
            found = find(node["spec"], self.trusted)
        except (ImportError, OSError, ValueError) as error:
            raise _needs_template(node, f" ({error})") from error
        if not isinstance(found, type | None):
            raise _needs_template(node, f" ({node['spec']} is no class)")
        return found

    def _outdated(self, plain: Any) -> Any:
        if self.whole:
            raise Outdated("It holds a result of an earlier hierflow.")
        return plain


def _pack(value: Any, path: str, tensors: dict[str, np.ndarray], static: bool = False) -> Any:
    def child(name: Any, item: Any) -> Any:
        fixed = static or _is_static(type(value), name)
        return _pack(item, f"{path}.{name}" if path else str(name), tensors, fixed)

    cls = type(value)
    described = {"class": _label(value), "at": path}
    if isinstance(value, enum.Enum):
        return {"type": "enum", **described, "spec": spec_of(cls), "member": value.name}
    if value is None or cls in (bool, int, float, str):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _pack_array(value, path, tensors)
    if isinstance(value, np.dtype | Path):
        return {"type": "path" if isinstance(value, Path) else "dtype", "name": str(value)}
    if cls in (list, tuple):
        return {"type": cls.__name__, "items": [child(*pair) for pair in enumerate(value)]}
    if cls is dict:
        return {"type": "dict", "items": [[child("", k), child(k, v)] for k, v in value.items()]}
    if (names := _field_names(cls)) is not None:
        fields = {name: child(name, getattr(value, name)) for name in names}
        return {"type": "record", **described, "spec": spec_of(cls), "fields": fields}
    if not jax.tree_util.all_leaves([value]):
        pairs = [(stored_name(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(value)]
        return {"type": "opaque", **described, "leaves": {n: child(n, leaf) for n, leaf in pairs}}
    if callable(value) and (spec := spec_of(value)) is not None:
        return {"type": "named", **described, "spec": spec, "source": source_digest(spec)}
    if callable(value) or static:
        return {"type": "opaque", **described, "leaves": None}
    # Taking such a value from a template would silently undo every change made to it.
    raise TypeError(
        f"Cannot store the {cls.__name__} at {path or 'the top'!r}. Use arrays, numbers, strings, "
        "containers and pytrees of these."
    )


def _pack_array(value: Any, path: str, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    node: dict[str, Any] = {"type": "array", "home": "numpy"}
    if isinstance(value, np.generic):
        node["home"] = "scalar"
    elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        node.update(home="key", impl=str(jax.random.key_impl(value)))
        value = jax.random.key_data(value)
    elif isinstance(value, jax.Array):
        node["home"] = "weak" if value.weak_type else "jax"
    array = to_host(value)
    if array.dtype.kind == "U":
        return {"type": "strings", "items": array.ravel().tolist(), "shape": list(array.shape)}
    if array.dtype.hasobject:
        raise TypeError(f"Cannot store the array of Python objects at {path or 'the top'!r}.")
    if array.dtype.kind not in "biuf":  # NumPy's safetensors lacks bfloat16 and complex128.
        node.update(dtype=array.dtype.name, shape=list(array.shape))
        array = array.ravel().view(np.uint8)
    name = path or "value"
    while name in tensors or name == "__metadata__":
        name += "'"
    tensors[name] = array
    return {**node, "tensor": name}


def _unpack_array(node: dict[str, Any], tensor: np.ndarray, as_numpy: bool) -> Any:
    array = np.array(tensor, order="C")
    if "dtype" in node:
        array = array.view(jnp.dtype(node["dtype"])).reshape(node["shape"])
    if node["home"] == "key":
        return jax.random.wrap_key_data(jax.device_put(array), impl=node["impl"])
    if node["home"] == "scalar":
        return array[()]
    if as_numpy or node["home"] == "numpy":
        return array
    if node["home"] == "weak":  # A strong float64 would promote a float32 model.
        if not array.ndim:
            return jnp.asarray(array.item())
        return jnp.full(array.shape, array.dtype.type(0).item()).at[...].set(array)
    return jax.device_put(array)


def _defaults(cls: type) -> dict[str, Any]:
    if not dataclasses.is_dataclass(cls):
        return dict(getattr(cls, "_field_defaults", {}))
    found = {}
    for field in dataclasses.fields(cls):
        if field.default is not dataclasses.MISSING:
            found[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            found[field.name] = field.default_factory()
    return found


def _field_names(cls: type) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None


def _is_static(cls: type, name: Any) -> bool:
    """Whether the field is static, as Equinox or Flax marks it."""
    marks = getattr(getattr(cls, "__dataclass_fields__", {}).get(name), "metadata", {})
    return marks.get("static") or not marks.get("pytree_node", True)


def _label(value: Any) -> str:
    """What must agree between a stored node and the template's: a function's name, or the type."""
    return value.__name__ if inspect.isroutine(value) else type(value).__name__


def _needs_template(node: dict[str, Any], cause: str = "") -> TemplateNeeded:
    part = f"{node['class']} at {node['at'] or 'the top'!r}"
    return TemplateNeeded(f"{part} cannot be rebuilt from a file alone{cause}.")
