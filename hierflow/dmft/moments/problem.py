"""A task as linear regression, in modes that the inputs leave uncorrelated."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..._core.gaussian import normals
from ..._core.polynomials import polynomial_degree
from ..._core.tracing import jit_anew
from ...task import Gaussian, RandomFeatures, Task
from .spectrum import spectrum_of

_MOST_MODES, _WIDTH = 2048, 0.005  # Among more variances, those within this share are merged.
_DRAWN_NUMBERS, _MOST_STARTS = 2**24, 2**14  # Both limit how many drawn starts are averaged.


class Regression(NamedTuple):
    """`w . x + b` under the squared error. A mode stands for `counts` coordinates.

    Attributes:
        parts: The leaf of the parameters to which each mode belongs. A bias is the last mode.
        floor: The mean squared error of the best model.
        noise: One over the batch size.
        scale: The loss over half the squared error.
        targets: For random features, the sum of `w*^2` in each mode.
        places: For `Gaussian` data, the mode of each coordinate.
    """

    variances: Float[Array, " modes"]
    counts: Float[Array, " modes"]
    parts: Int[Array, " modes"]
    floor: Float[Array, ""]
    noise: Float[Array, ""]
    scale: Float[Array, ""]
    targets: Float[Array, " bins"] | None
    places: Any

    @classmethod
    def of(cls, task: Task) -> "Regression":
        """Refuses any other task by name."""
        data, order, targets, places = task.data, _order(task.parameters), None, None
        if isinstance(data, RandomFeatures):
            scale, (variances, counts, targets, floor) = _scale(task, data.size), spectrum_of(data)
        elif isinstance(data, Gaussian) and not data.reuse:
            scale, z = _scale(task, data.inputs), jnp.zeros(data.k, task.dtype)
            if polynomial_degree(data.teacher.target, z) not in (0, 1):
                raise _refusal("a teacher that is linear in z")
            given = np.ones(data.inputs) if data.variances is None else np.asarray(data.variances)
            merged = np.round(np.log(given.clip(1e-37)) / _WIDTH)
            labels = merged if len(np.unique(given)) > _MOST_MODES else given
            _, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
            variances = np.bincount(places, given) / counts
            # Without a bias, a constant in the labels acts as noise.
            constant: Any = jnp.sum(data.teacher.target(z))
            floor = data.noise**2 + (len(order) == 1) * constant**2
        else:
            raise _refusal("fresh batches, of hf.task.RandomFeatures or hf.Gaussian(reuse=False)")
        bias, parts = np.ones(len(order) - 1), np.repeat(order, [len(counts), 1][: len(order)])
        modes = np.append(variances, bias), np.append(counts, bias), parts
        noise = 0.0 if data.is_population else 1 / data.samples
        return jax.tree.map(jnp.asarray, cls._make([*modes, floor, noise, scale, targets, places]))

    def start(self, task: Task, key: PRNGKeyArray) -> Float[Array, "2 2 modes"]:
        """The second moments of the error `w - w*` and of `w*`, summed within each mode."""

        def of_one(key: PRNGKeyArray) -> Array:
            parameters, instance = task.draw(key)
            weights, *bias = (jax.tree.leaves(parameters)[i].ravel() for i in _order(parameters))
            if self.targets is not None:
                # The features' eigenvectors are uniform, so they spread any start evenly.
                own = jnp.pad(self.targets, (0, len(bias)))
                spread = self.counts.at[: len(self.targets)].multiply(jnp.mean(weights**2))
                spread = spread.at[-1].multiply(bias[0][0] ** 2 if bias else 1)
                return jnp.array([[own + spread, -own], [-own, own]])
            teacher = task.data.in_frame(instance.frame).teacher
            offset, slope = jax.value_and_grad(lambda x: teacher(x).sum())(0 * weights)
            target = jnp.append(slope, jnp.full(len(bias), offset))
            pair = jnp.stack([jnp.concatenate([weights, *bias]) - target, target], axis=1)
            places = jnp.append(self.places, jnp.full(len(bias), len(self.counts) - 1))
            return jax.ops.segment_sum(pair[:, None] * pair[..., None], places, len(self.counts)).T

        size = sum(leaf.size for leaf in jax.tree.leaves(task.parameters))
        count = min(_DRAWN_NUMBERS // size, _MOST_STARTS) * task.draws_its_start
        return jax.lax.map(of_one, jax.random.split(key, max(count, 1))).mean(0)


def _refusal(need: str) -> ValueError:
    return ValueError(f"Moments needs {need}. hf.Simulate() takes any task.")


def _order(parameters: PyTree) -> list[int]:
    """The places of `w`, and of `b` if there is one, among the leaves."""
    return np.argsort([-x.size for x in jax.tree.leaves(parameters)], kind="stable").tolist()


def _scale(task: Task, size: int) -> Array:
    """`Regression.scale`, once the model and the loss are known to have that form."""
    if task.penalty is not None or task.call.special:
        raise _refusal(f"a plain linear model, and cannot take {task.call.special or 'penalty='}")
    (leaves, model), order = jax.tree.flatten(task.parameters), _order(task.parameters)

    def trial() -> tuple[Array, Array, Array]:
        # A trial shows the coefficients, and the traced degree a clip that sets in far away.
        fixed, keys = task.draw(jax.random.key(0))[1].fixed, jax.random.split(jax.random.key(1), 3)
        x = normals(keys[2], (1, size), task.dtype) / size**0.5
        drawn = [normals(key, leaf.shape, leaf.dtype) for key, leaf in zip(keys, leaves)]
        outputs = lambda x, *own: task.outputs(jax.tree.unflatten(model, own), fixed, x)[0]  # noqa: E731
        found, (weights, *bias) = outputs(x, *drawn)[0], (drawn[i].ravel() for i in order)
        is_linear = jnp.allclose(found, x @ weights + sum(bias), atol=1e-3) & (found.size == 1)
        is_linear &= ~outputs(x, *map(jnp.zeros_like, drawn)).any()  # However small an offset is.
        # These six points fix a quadratic in two variables.
        values, labels = jnp.array([[1, 0, 0, 1, -2, 3], [0, 0, 1, 1, 1, -1]], task.dtype)
        label = jax.eval_shape(lambda: task.examples(keys[0], 1).y[0])
        score = jax.vmap(lambda a, b: task.score(jnp.full_like(found, a), jnp.full_like(label, b)))
        losses = score(values, labels)
        is_square = jnp.allclose(losses / abs(losses[0]), (values - labels) ** 2, atol=1e-4)
        is_square &= polynomial_degree(score, values, labels) == 2 and label.size == 1
        return is_linear & (polynomial_degree(outputs, x, *drawn) == 2), is_square, 2 * losses[0]

    with jax.core.eval_context():
        fits = [leaves[i].size for i in order] in ([size], [size, 1])
        is_linear, is_square, scale = map(np.asarray, jit_anew(trial)() if fits else (0, 0, 0))
    if not is_linear:
        raise _refusal("a linear model w . x + b with one output, all of it trained")
    if not is_square:
        raise _refusal("the squared error as its loss")
    return jnp.asarray(scale)
