"""The spectrum of a simulated run of any model on any data, from products with its Hessian."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._core.results import Status
from ...task import Gaussian, Mixture, Sampler, Task
from ...task.training import RunState, Training
from ..request import Request
from ..spectrum import RunSpectrum, SpectrumEnd, over_runs
from .density import LanczosDensity, quadrature_rules
from .eigenvalues import eigenpairs
from .first_layer_lanczos import TOLERANCE
from .operators import hessian
from .traced import Operator, as_operator

_PROBES = 8
"""Of the density, in all runs together."""
_CHUNK = 2048


def measure_any_task(request: Request, step: int) -> dict[str, Any]:
    """The fields of a `Spectrum`. Nothing tells a bulk from outliers here, so it has no edges."""
    steps, keys = request.lanczos_steps, request.keys()
    spectra, rules, status = [], [], Status.of()
    for run, key in enumerate(keys):
        data_key, start_key, probe_key = jax.random.split(key, 3)
        operator = as_operator(_hessian(request, run, step, data_key))
        shared: dict[str, Any] = {"key": start_key, "max_bytes": request.max_bytes}
        count = min(request.leading, operator.in_size())
        top = eigenpairs(operator, count, tolerance=TOLERANCE / 10, **shared)
        bottom = eigenpairs(operator, which="smallest", tolerance=TOLERANCE, **shared)
        probes = math.ceil(_PROBES / len(keys))
        rules.append(quadrature_rules(operator, probe_key, probes, steps, request.max_bytes))
        status = status.then(top.status).then(bottom.status).then(rules[-1].status)
        left, right = (
            SpectrumEnd(float(found.values[0]), extreme_error=float(found.residual_norms[0]))
            for found in (bottom, top)
        )
        spectra.append(RunSpectrum(left, right, np.asarray(top.values)))
    nodes = jnp.concatenate([rule.nodes for rule in rules])
    density = LanczosDensity(nodes, jnp.concatenate([rule.weights for rule in rules]), status)
    fields = over_runs(spectra) | {"outliers": None, "alignments": None, "status": status}
    return fields | {"route": "lanczos", "spikes": {}, "_bulk": density}


def _hessian(request: Request, run: int, step: int, key: PRNGKeyArray) -> Operator:
    evolution, task = request.evolution, request.evolution.task
    process, state = evolution.replay(run, step)
    parameters, (fixed, frame) = process.scored(state), state.instance
    if request.samples == "fresh":
        examples = _fresh(task.data.in_frame(frame), state.held, key)
    elif task.call.special:  # BatchNorm couples the examples, so they cannot be taken in chunks.
        return hessian(eqx.Partial(_training_loss, process, state, jnp.int32(step)), parameters)
    else:
        examples = evolution.training_samples(run, step)
    chunk_size = min(getattr(task.data, "batch_size", None) or _CHUNK, _CHUNK)
    loss = eqx.Partial(_example_loss, task, fixed)
    # As bare leaves, the parameters are not taken for a model in training mode.
    return hessian(loss, jax.tree.leaves(parameters), tuple(examples), chunk_size=chunk_size)


def _training_loss(process: Training, state: RunState, step: Array, parameters: PyTree) -> Array:
    return process.point(state, step).loss(parameters)


def _example_loss(task: Task, fixed: PyTree, leaves: list[Array], example: tuple) -> Array:
    """In inference mode."""
    parameters = jax.tree.unflatten(jax.tree.structure(task.parameters), leaves)
    x, y = jax.tree.map(lambda leaf: leaf[None], example)
    loss = jax.vmap(task.score)(task.outputs(parameters, fixed, x)[0], y)[0]
    return loss + task.penalty_of(fixed, parameters)


def _fresh(data: Any, held: PyTree, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
    """Samples that the run has not seen: as many new draws, or else its test set."""
    if isinstance(data, Gaussian | Mixture | Sampler):
        return data.draw(key, data.samples or 0)
    if "test" not in (unseen := data.unseen(held)):
        name = type(data).__name__
        raise ValueError(f"The fresh samples of a {name} are its test set, but this one has none.")
    return unseen["test"]
