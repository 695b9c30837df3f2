"""The variables that a stage can reach, so that a resume can tell when one has another value.

A notebook has no file whose edit would show, and a script may make its data before the study
opens. So the stage's function is followed through its closure and the globals that it names, into
containers, modules and further functions. Digests that differ for no good reason cost only time:
the stage is computed again.
"""

import collections
import contextlib
import dataclasses
import dis
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ..._core.programs import digest_of_arrays
from ..specs import digest
from .inputs import file_digest, is_installed

_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
# A run may go on with other devices. The files of Python modules are checked as inputs.
_IGNORED = (jax.sharding.Mesh, jax.sharding.Sharding, jax.Device, types.ModuleType)


class Variables:
    """What `function` can reach at this moment, with any `others` by name.

    Attributes:
        digests: By the name of each variable. Variables of one name in several functions share one.
    """

    def __init__(self, function: Callable[..., Any], **others: Any) -> None:
        self._known: dict[int, tuple[Any, str]] = {}  # It keeps each value, and so its id, alive.
        self._found: dict[str, list[Any]] = collections.defaultdict(list)
        module = getattr(function, "__module__", None)
        self._follow({f"its function in {module}": function} | others)
        self.digests = {
            name: digest("".join(map(self._digest, values)).encode())
            for name, values in self._found.items()
        }

    def kept_in(self, later: "Variables") -> dict[str, str]:
        """The digests to store. What a stage changes itself, such as a log, is no input of it."""
        return {name: x for name, x in self.digests.items() if later.digests.get(name) == x}

    def changed_since(self, stored: Mapping[str, str], is_lenient: bool) -> list[str]:
        """The names with other digests. `is_lenient` leaves out whole numbers, text and paths."""
        changed = [name for name, x in self.digests.items() if stored.get(name, x) != x]
        plain = (int, str, os.PathLike) if is_lenient else ()
        return [own for own in changed if not all(isinstance(x, plain) for x in self._found[own])]

    def _follow(self, variables: Mapping[str, Any]) -> None:
        for name, value in variables.items():
            self._found[name].append(value)
            self._digest(value)

    def _digest(self, value: Any) -> str:
        if id(value) not in self._known:
            self._known[id(value)] = value, "itself"  # For a value that holds itself.
            try:
                own, parts = self._split(value)
            except Exception:  # Anybody's object, such as a closed archive, must not stop a study.
                own, parts = "unreadable", []
            text = "".join([type(value).__name__, own, *map(self._digest, parts)])
            self._known[id(value)] = value, digest(ascii(text).encode())
        return self._known[id(value)][1]

    def _split(self, value: Any) -> tuple[str, list[Any]]:
        """Text for what is the value's own, and the values that it holds."""
        match value:
            case _ if isinstance(value, _IGNORED):
                return "", []
            case int() | float() | None:
                return repr(value), []
            case str() | os.PathLike():
                # A library may read this file without Python's `open`.
                if content := file_digest(os.path.expanduser(value)):
                    self._follow({f"the file {value}": content.encode()})
                return str(value), []
            case np.ndarray() if value.dtype.hasobject:
                return "", value.tolist() if value.ndim else [value.item()]
            case jax.Array() if value.is_deleted() or not value.is_fully_addressable:
                return str(value.shape), []
            case np.ndarray() | jax.Array():
                return digest_of_arrays(value), []
            case Mapping():
                return "", [*value, *value.values()]
            case list() | tuple() if all(type(item) in (int, float) for item in value):
                return repr(value), []  # A million token ids would take seconds one by one.
            case list() | tuple():
                return "", list(value)
            case set() | frozenset():
                return "".join(sorted(map(self._digest, value))), []
            case types.CodeType():
                return value.co_code.hex(), [value.co_names, value.co_consts]
            case types.FunctionType():
                is_users = _is_users(value.__globals__)
                self._follow(dict(_closure(value)) | (dict(_globals(value)) if is_users else {}))
                code = value.__code__ if is_users else value.__globals__["__name__"]
                return value.__qualname__, [code, value.__defaults__, value.__kwdefaults__]
            case functools.partial():
                return "", [value.func, value.args, value.keywords]
            case types.MethodType() | staticmethod() | classmethod():
                return "", [value.__func__, getattr(value, "__self__", None)]
            case property():
                return "", [value.fget]
            case jax.tree_util.PyTreeDef():  # It holds the classes and the static fields.
                return "", [value.node_data(), value.children()]
            case type():
                return value.__qualname__, list(_members(value))
            case _ if dataclasses.is_dataclass(value):
                fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
                return "", [type(value), *fields]
            case _ if hasattr(type(value), "to_numpy"):  # A table, as of pandas.
                return repr(value), [value.to_numpy()]
            case _ if not jax.tree_util.all_leaves([value]):
                return "", list(jax.tree.flatten(value))
            case _ if isinstance(value, types.SimpleNamespace) or _is_users_class(type(value)):
                return "", [type(value), getattr(value, "__dict__", None)]
            case _ if callable(value) and getattr(value, "__dict__", None):
                # A library's wrapper, as of `jax.jit`. Its private fields hold caches and places.
                public = [item for name, item in vars(value).items() if not name.startswith("_")]
                return "", [type(value), getattr(value, "__wrapped__", None), *public]
        return _ADDRESS.sub("", repr(value)), []


def _closure(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            if not name.startswith("__"):  # Python's own cells hold a class's line and module.
                yield name, cell.cell_contents


def _globals(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Those that the function reads, or one that is defined inside it."""
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                yield step.argval, function.__globals__[step.argval]


def _members(cls: type) -> Iterator[Any]:
    """The methods and constants that the user wrote for a class, without Python's bookkeeping."""
    for base in filter(_is_users_class, cls.__mro__):
        for name, member in vars(base).items():
            if not name.startswith("__") or isinstance(member, types.FunctionType):
                yield member


def _is_users_class(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return package not in sys.stdlib_module_names and _is_users(namespace)


def _is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a notebook, or of a file that is not installed."""
    return not (namespace.get("__file__") and is_installed(namespace["__file__"]))
