"""Gaussian inputs, and the teacher that labels them."""

import math
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..._core.checks import as_float, check_count, check_positive
from ..._core.gaussian import normals, with_tails
from ..._core.linalg import dot, inner
from ..._core.matrices import row_basis
from ..._core.polynomials import growth_degree
from ..._core.trees import replaced
from ...dynamics.objectives import gaussian_inputs
from ...hermite.indexing import SECTORS
from ...models import HermiteTable, Teacher, ThreeLayer
from ...models.losses import half_squared_error
from ...models.teachers import as_teacher
from ..calling import Learner
from ..checks import takes_input
from ..data.base import Examples, checked_batch_size
from ..data.drawn import Held
from .base import AbstractGaussianData
from .reader import input_sizes, named_places


class Frame(NamedTuple):
    """Where one run's teacher looks.

    Attributes:
        rows: The teacher's, so that `z = rows @ x`.
        basis: Orthonormal rows that span them in white coordinates, `x / sqrt(variances)`.
        root: The matrix with `z = root @ basis @ white`. It is the identity for unit variances.
    """

    # The spectra keep these on the host, and training on the device.
    rows: Any
    basis: Any
    root: Any

    def to_teacher(self, white: Float[Array, "k n"]) -> Float[Array, "k n"]:
        """The teacher's coordinates `z`, from their white counterparts."""
        return dot(self.root, white)


class Gaussian(AbstractGaussianData):
    """Inputs with independent, centred Gaussian coordinates, which the task's teacher labels.

    Args:
        samples: The size of the data set, or of each fresh batch. `None` or infinity trains on the
            population risk.
        reuse: Whether every step uses the same samples. Otherwise each step draws new ones.
        variances: One for each coordinate, none negative. By default all are one.
        noise: The standard deviation of Gaussian noise on each label, drawn once per sample.
        batch_size: With `reuse`, each step takes this many distinct samples of the data set,
            independently of the other steps. `train_loss` is still the mean over all of them.
        dimension: The length of an input. By default it is the one that the model takes.
    """

    samples: int | None = eqx.field(static=True)
    reuse: bool = eqx.field(static=True)
    variances: Float[Array, " d"] | None
    noise: float = eqx.field(static=True)
    batch_size: int | None = eqx.field(static=True)
    dimension: int | None = eqx.field(static=True, default=None)
    # A task sets the rest.
    teacher: Any = eqx.field(default=None, repr=False)
    sector_weights: Float[Array, " 5"] | None = eqx.field(default=None, repr=False)
    random_frame: bool = eqx.field(static=True, default=False, repr=False)
    has_exact_risk: bool = eqx.field(static=True, default=False, repr=False)
    inputs: int = eqx.field(static=True, default=0, repr=False)
    _heavy_tails: bool = eqx.field(static=True, default=False, repr=False)
    _frame: Any = eqx.field(default=None, repr=False)

    def __init__(
        self,
        samples: int | float | None,
        reuse: bool = True,
        variances: ArrayLike | None = None,
        noise: float = 0.0,
        *,
        batch_size: int | None = None,
        dimension: int | None = None,
    ) -> None:
        self.samples = None if samples in (None, math.inf) else check_count("samples", samples)
        self.reuse = bool(reuse) and self.samples is not None
        if variances is not None:
            variances = as_float("variances", variances, 1)
            check_positive("variances", variances, allow_zero=True)
        check_positive("noise", noise, allow_zero=True)
        if np.ndim(noise):
            raise ValueError(f"noise must be one number, but it has shape {np.shape(noise)}.")
        self.variances, self.noise = variances, float(noise)
        self.batch_size = checked_batch_size(batch_size, self.samples or 0, self.reuse)
        self.dimension = None if dimension is None else check_count("dimension", dimension)

    @property
    def is_population(self) -> bool:
        return self.samples is None

    @property
    def unsampled(self) -> Self:
        """The population of the same inputs and labels."""
        return replaced(self, samples=None, reuse=False, batch_size=None)

    @property
    def scales(self) -> Float[Array, " d"] | float:
        """The standard deviations, which turn white coordinates into the model's."""
        return 1.0 if self.variances is None else jnp.sqrt(self.variances).astype(self.dtype)

    @property
    def k(self) -> int:
        return self.teacher.k

    @property
    def noisy(self) -> int:
        if not self.noise:
            return 0
        z = jax.ShapeDtypeStruct((self.k,), self.dtype)
        return jax.eval_shape(lambda z: jnp.asarray(self.teacher.target(z)), z).size

    def label(self, z: Float[Array, " k"], noise: Float[Array, " noisy"]) -> Array:
        label = jnp.asarray(self.teacher.target(z))
        if self.noise:
            return label.astype(z.dtype) + self.noise * noise.reshape(label.shape)
        return label if jnp.issubdtype(label.dtype, jnp.integer) else label.astype(z.dtype)

    def draw_frame(self, key: PRNGKeyArray) -> Frame:
        if self.random_frame:
            rows = row_basis(normals(key, (self.k, self.inputs), self.dtype))[1]
        else:
            rows = self.teacher.frame(self.inputs).astype(self.dtype)
        if self.variances is None:
            return Frame(rows, rows, jnp.eye(self.k, dtype=self.dtype))
        root, basis = row_basis(rows * self.scales)
        return Frame(rows, basis, root)

    def in_frame(self, frame: Frame) -> Self:
        return replaced(self, _frame=frame, teacher=replaced(self.teacher, basis=frame.rows))

    def draw(self, key: PRNGKeyArray, count: int) -> Examples:
        return self.labelled(*gaussian_inputs(key, count, self.inputs, self.noisy, self.dtype))

    def labelled(self, white: Float[Array, "n d"], noise: Float[Array, "n noisy"]) -> Examples:
        """One run's examples, from standard normal inputs and label noise."""
        x = white * self.scales
        return Examples(x, jax.vmap(self.label)(inner(x, self._frame.rows), noise))

    def begin(self, key: PRNGKeyArray, test_samples: int) -> Held:
        held = super().begin(key, test_samples)
        if not self._heavy_tails:
            return held
        # These inputs are stretched and labelled anew at each record, so they stay white.
        sizes = test_samples, self.inputs, self.noisy, self.dtype
        return held._replace(test=Examples(*gaussian_inputs(jax.random.fold_in(key, 2), *sizes)))

    def weighted(self, held: Held, model: PyTree) -> dict[str, tuple[Examples, Array | None]]:
        """If rare inputs may carry the loss, the examples reach far out along whatever reads one.

        That is the teacher's rows, and every row or column of the model as long as an input.
        """
        if not self._heavy_tails:
            return super().weighted(held, model)
        rows, d = [self._frame.rows], self.inputs
        for leaf in jax.tree.leaves(model):
            if jnp.issubdtype(leaf.dtype, jnp.floating):
                axes = [axis for axis, size in enumerate(leaf.shape) if size == d]
                rows += [jnp.moveaxis(leaf, axis, -1).reshape(-1, d) for axis in axes]
        directions = jnp.vstack(rows, self.dtype) * self.scales
        white, weights = with_tails(held.test.x.T, self._frame.basis, directions)
        return {"test": (self.labelled(white.T, held.test.y), weights)}

    @property
    def labelling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("teacher", "random_frame", "sector_weights")}

    def without_first_layer(self, obstacle: str) -> Self:
        return replaced(super().without_first_layer(obstacle), has_exact_risk=False)

    def for_learner(  # type: ignore[override]
        self,
        learner: Learner,
        first_layer: Any,
        teacher: Any = None,
        random_frame: bool = False,
        sector_weights: ArrayLike | None = None,
    ) -> Self:
        if teacher is None:
            raise ValueError("hf.Gaussian inputs need a teacher that labels them.")
        teacher, places = as_teacher(teacher), named_places(*learner[:2], first_layer)
        d = self.dimension or self._find_dimension(learner, teacher, places)
        if self.variances is not None and len(self.variances) != d:
            raise ValueError(
                f"There are {len(self.variances)} variances, but the model reads {d} inputs."
            )
        if (read := teacher.k if random_frame else teacher.dimension) > d:
            raise ValueError(f"The teacher reads {read} inputs, but the model reads only {d}.")
        data = self._read_by(learner, places, (d,))
        data = replaced(data, teacher=teacher, random_frame=bool(random_frame), inputs=d)

        # The test loss is then a sum of Hermite sector errors that are known in closed form.
        is_table = isinstance(teacher.target, HermiteTable) and self.variances is None
        is_default = learner.loss is half_squared_error and _is_quartic(learner.parameters)
        exact = data.has_first_layer and is_default and (_is_quartic(teacher.target) or is_table)
        if sector_weights is not None:
            sector_weights = as_float("sector_weights", sector_weights, 1)
            check_positive("sector_weights", sector_weights, allow_zero=True)
            if len(sector_weights) != SECTORS or not (exact and self.is_population):
                raise ValueError(
                    "sector_weights takes one factor for each order from 0 to 4, and needs a "
                    "ThreeLayer with he2 links, a teacher that is one too or a Hermite table, the "
                    "default loss, and hf.Gaussian(samples=None)."
                )
        heavy_tails = data._growth(learner) > 2
        return replaced(
            data, sector_weights=sector_weights, has_exact_risk=exact, _heavy_tails=heavy_tails
        )

    def _growth(self, learner: Learner) -> float:
        """A bound on the power of the input at which the loss grows."""

        def loss(white: Array, noise: Array) -> Array:
            key = jax.random.key(0)
            x, y = self.in_frame(self.draw_frame(key)).labelled(white, noise)
            outputs = learner.call(learner.rebuild, learner.parameters, x, key, False)[0]
            return jax.vmap(learner.loss)(outputs, y)

        inputs = (jax.ShapeDtypeStruct((1, n), self.dtype) for n in (self.inputs, self.noisy))
        return growth_degree(loss, *inputs)

    def _find_dimension(self, learner: Learner, teacher: Teacher, places: tuple | None) -> int:
        """The length of an input: the one among the model's axes on which it can be called."""
        sizes = input_sizes(learner.parameters, learner.rebuild, places)

        def is_taken(size: int) -> bool:
            x = jax.ShapeDtypeStruct((size,), self._input_dtype(learner, places))
            return takes_input(learner, x)

        if places is not None:  # Its last axis comes first.
            return next(filter(is_taken, sizes), sizes[0])
        stated = [] if self.variances is None else [len(self.variances)]
        if teacher.basis is not None:
            stated.append(teacher.basis.shape[1])
        # An input of length one would broadcast against anything.
        taken = list(filter(is_taken, stated))[:1] or [n for n in sizes if n > 1 and is_taken(n)]
        if len(taken) != 1:
            found = f"inputs of the lengths {taken}" if taken else "no input as long as an axis"
            raise ValueError(f"The model takes {found}. Give hf.Gaussian(..., dimension=d).")
        return taken[0]


def _is_quartic(model: PyTree) -> bool:
    return type(model) is ThreeLayer and model.is_quartic
