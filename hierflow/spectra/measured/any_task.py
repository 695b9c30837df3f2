"""The spectrum of a simulated run of any model on any data, from products with its Hessian."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._core.results import Status
from ...task import Dataset, Evolution, Task
from ..routes import Options
from ..spectrum import Eigenvalues, RunSpectrum, SpectrumEnd, over_runs
from .density import LanczosDensity, quadrature_rules
from .eigenvalues import eigenpairs
from .first_layer_lanczos import TOLERANCE
from .operators import hessian

_PROBES = 8
"""Of the density, in all runs together."""
_CHUNK = 2048


def measure_any_task(
    evolution: Evolution, fresh: bool, step: int, key: PRNGKeyArray, options: Options
) -> dict[str, Any]:
    """The fields of a `Spectrum`. Nothing tells a bulk from outliers here, so it has no edges."""
    task, runs = evolution.task, evolution.method.runs
    loss = eqx.Partial(_example_loss, task.loss, task.dtype)
    steps = options.lanczos_steps
    spectra, rules, status = [], [], Status.of()
    for run in range(runs):
        data_key, start_key, probe_key = jax.random.split(jax.random.fold_in(key, run), 3)
        data = _fresh(evolution, run, data_key) if fresh else evolution.training_samples(run, step)
        operator = hessian(
            loss,
            evolution.model(run, step),
            tuple(data),
            parameters=task.trainable,
            chunk_size=min(task.data.batch_size or _CHUNK, _CHUNK),
        )
        shared: dict[str, Any] = {"key": start_key, "max_bytes": options.max_bytes}
        count = min(options.leading, operator.in_size())
        top = eigenpairs(operator, count, tolerance=TOLERANCE / 10, **shared)
        bottom = eigenpairs(operator, which="smallest", tolerance=TOLERANCE, **shared)
        probes = math.ceil(_PROBES / runs)
        rules.append(quadrature_rules(operator, probe_key, probes, steps, options.max_bytes))
        status = status.then(top.status).then(bottom.status).then(rules[-1].status)
        left, right = (
            SpectrumEnd(
                edge=np.nan,
                fluctuation=np.nan,
                outliers=Eigenvalues(),
                extreme=float(found.values[0]),
                extreme_error=float(found.residual_norms[0]),
            )
            for found in (bottom, top)
        )
        spectra.append(RunSpectrum(left, right, Eigenvalues(), np.asarray(top.values), 0.0, True))
    nodes = jnp.concatenate([rule.nodes for rule in rules])
    density = LanczosDensity(nodes, jnp.concatenate([rule.weights for rule in rules]), status)
    return over_runs(spectra) | {
        "route": "lanczos",
        "spikes": {},
        "status": status,
        "_bulk": density,
    }


def _example_loss(loss: Any, dtype: jnp.dtype, model: PyTree, example: tuple) -> Array:
    return jnp.asarray(loss(model(example[0]), example[1]), dtype).squeeze()


def _fresh(evolution: Evolution, run: int, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
    """Samples that the run has not seen: new draws, or the test set of a `Dataset`."""
    task: Task = evolution.task
    if not isinstance(task.data, Dataset):
        instance = evolution.replay(run, 0)[1].instance
        return task.data.in_frame(instance.frame).draw(key, task.data.samples)
    if task.data.held_out is None:
        raise ValueError("The fresh samples of a Dataset are its test set, but this one has none.")
    return task.data.held_out
