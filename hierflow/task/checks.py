"""Whether the parts of a task fit together. A task is checked once, when it is made."""

from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._core.checks import is_traced
from .._core.indexing import check_indices
from .._core.parameters import Rebuild
from .._core.trees import nodes_of
from .data.base import AbstractData, Dataset, Examples, Gaussian
from .gaussian.mixture import Mixture

if TYPE_CHECKING:
    from .task import Task


def check_kinds(teacher: object, data: object, random_frame: bool) -> None:
    """Gaussian inputs need a teacher, and other data have their own labels."""
    if isinstance(teacher, AbstractData):
        raise TypeError("Pass the data by name, as in hf.Task(model, data=data, loss=loss).")
    if not isinstance(data, AbstractData):
        raise TypeError(
            "data must be like hf.Dataset(x, y) or hf.Gaussian(samples=900), but it is a "
            f"{type(data).__name__}."
        )
    if isinstance(data, Gaussian):
        if teacher is None:
            raise ValueError("hf.Gaussian inputs need a teacher that labels them.")
    elif teacher is not None or random_frame:
        raise ValueError(
            f"A {type(data).__name__} has its own labels, so it takes no teacher and no "
            "random_frame."
        )


def find_dimension(task: "Task", data: Gaussian, sizes: list[int], is_named: bool) -> int:
    """The length of a Gaussian input: the one among `sizes` on which the model can be called."""
    if data.dimension is not None:
        return data.dimension

    def is_taken(size: int) -> bool:
        x = jax.ShapeDtypeStruct((size,), task.dtype)
        return _failure(task.parameters, task.rebuild, x) is None

    if is_named:  # Its last axis comes first.
        return next(filter(is_taken, sizes), sizes[0])
    stated = [] if data.variances is None else [len(data.variances)]
    if task.teacher.basis is not None:
        stated.append(task.teacher.basis.shape[1])
    # An input of length one would broadcast against anything.
    taken = list(filter(is_taken, stated))[:1] or [n for n in sizes if n > 1 and is_taken(n)]
    if len(taken) != 1:
        for size in [*stated, *sizes]:
            _check_mode(_failure(task.parameters, task.rebuild, jnp.zeros(size, task.dtype)))
        found = f"inputs of the lengths {taken}" if taken else "no input as long as one of its axes"
        raise ValueError(f"The model takes {found}. Give hf.Gaussian(..., dimension=d).")
    return taken[0]


def check_dimension(task: "Task") -> None:
    """The variances and the teacher must fit the input."""
    d, variances = task.dimension, task.data.variances
    if variances is not None and len(variances) != d:
        raise ValueError(f"There are {len(variances)} variances, but the model reads {d} inputs.")
    read = task.k if task.random_frame else task.teacher.dimension
    if read > d:
        raise ValueError(f"The teacher reads {read} inputs, but the model reads only {d}.")


def check_call(parameters: PyTree, rebuild: Rebuild, x: PyTree) -> None:
    """The model must take one input like `x`, and be the same function at every call."""
    error = _failure(parameters, rebuild, x)
    _check_mode(error)
    if error is not None:
        raise ValueError(
            f"The model cannot be called on one input, {_describe(x)}: {error}. It gets a single "
            "example, with no batch axis."
        ) from error


def check_start(task: "Task") -> None:
    """`init` must give models that can share a compiled program with `model`."""
    if task.init is None:
        return
    drawn = eqx.filter_eval_shape(lambda key: task.draw(key)[0], jax.random.key(0))
    is_same = jax.tree.structure(drawn) == jax.tree.structure(task.parameters)  # type: ignore[operator]
    if not is_same or _describe(drawn) != _describe(task.parameters):
        raise ValueError(
            "init(key) must give a model of the same type, settings and shapes as model, but their "
            f"parameters are {_describe(drawn)} and {_describe(task.parameters)}."
        )


def check_loss(task: "Task") -> None:
    """One example must give one number, and no label or token may index past an array's end."""

    def one_example(task: "Task") -> Examples:
        return jax.tree.map(lambda leaf: leaf[0], task.examples(jax.random.key(0), 1))

    def loss(parameters: PyTree, rebuild: Rebuild, example: Examples) -> Array:
        return task.score(rebuild(parameters)(example.x), example.y)

    example = eqx.filter_eval_shape(one_example, task)
    check_call(task.parameters, task.rebuild, example.x)
    shape = eqx.filter_eval_shape(loss, task.parameters, task.rebuild, example).shape
    if shape != ():
        raise ValueError(f"The loss of one sample must be a scalar, but it has shape {shape}.")
    for largest in _largest_integers(task.data, example):
        name = "On the largest label or token, the model or the loss"
        check_indices(loss, task.parameters, task.rebuild, largest, name=name)


class _TrainingModeError(Exception):
    """A layer draws random numbers or keeps running statistics."""


def _failure(parameters: PyTree, rebuild: Rebuild, x: PyTree) -> Exception | None:
    """What goes wrong in a call on `x`. Each library has its own errors for a wrong shape."""

    def call(model: PyTree) -> PyTree:
        return model(jax.tree.map(jnp.zeros_like, x))

    try:
        eqx.filter_eval_shape(lambda rebuild, p: call(rebuild(p)), rebuild, parameters)
        changed = rebuild.changed_by(call, parameters)
    except Exception as error:
        is_training = "Dropout requires a key" in str(error) or _has_batch_norm(rebuild)
        return _TrainingModeError("eqx.nn.Dropout or BatchNorm") if is_training else error
    return _TrainingModeError(f"the state {changed[0]}") if changed else None


def _has_batch_norm(rebuild: Rebuild) -> bool:
    return any(not layer.inference for layer in nodes_of(rebuild, eqx.nn.BatchNorm))


def _check_mode(error: Exception | None) -> None:
    if isinstance(error, _TrainingModeError):
        raise ValueError(
            f"The model has BatchNorm or dropout in training mode ({error}). A task calls it on "
            "one example at a time, so batch statistics would be wrong and their updates lost. Use "
            "model.eval() or eqx.nn.inference_mode(model), or hf.train, which carries such state."
        )


def _largest_integers(data: AbstractData, example: Examples) -> list[Examples]:
    """An example for the training set and one for the test set, with each integer at its most."""
    if isinstance(data, Mixture):
        sets = [Examples(example.x, data.labels)]
    elif isinstance(data, Dataset):
        sets = [Examples(data.x, data.y), *filter(None, [data.held_out])]
    else:
        return []

    def largest(like: jax.ShapeDtypeStruct, array: Array) -> object:
        if not jnp.issubdtype(like.dtype, jnp.integer) or is_traced(array):
            return like
        return np.asarray(array).max(0)

    has_integers = any(jnp.issubdtype(x.dtype, jnp.integer) for x in jax.tree.leaves(example))
    return [jax.tree.map(largest, example, each) for each in sets if has_integers]


def _describe(tree: PyTree) -> str:
    return ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree))
