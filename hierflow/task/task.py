"""A learning problem, described once for simulation, theory and spectra."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._core.checks import as_float, check_finite, check_positive
from .._core.gaussian import normals
from .._core.linalg import dot
from .._core.matrices import row_basis
from .._core.parameters import Rebuild, split_parameters
from .._core.patterns import Selection
from ..hermite.indexing import SECTORS
from ..models import HermiteTable, Teacher, ThreeLayer
from ..models.losses import half_squared_error
from ..models.teachers import Target, as_teacher
from . import checks
from .data.base import AbstractData, Dataset, Examples, Gaussian
from .gaussian.mixture import Mixture, twin_of
from .gaussian.reader import FirstLayer, Reader, find_reader, input_sizes, named_places

Loss = Callable[[PyTree, PyTree], Array]


class Instance(NamedTuple):
    """What one run draws at its start, and then holds fixed. Without a teacher, `k` is zero.

    Attributes:
        fixed: The arrays of the model that are not trained.
        frame: The teacher's rows, so that `z = frame @ x`.
        basis: Orthonormal rows that span them in white coordinates, `x / sqrt(variances)`.
        root: The matrix with `z = root @ basis @ white`. It is the identity for unit variances.
    """

    fixed: PyTree
    frame: Float[Array, "k d"]
    basis: Float[Array, "k d"]
    root: Float[Array, "k k"]


class Task(eqx.Module):
    """A model, its data and a loss. `evolve` simulates or predicts its training.

    Nothing is rescaled: the model and the number of samples are at your own sizes.

    Args:
        model: `model(x)` for one input: an Equinox or Flax NNX module, or any callable pytree,
            such as `jax.tree_util.Partial(module.apply, variables)` for Flax Linen.
        teacher: Labels `Gaussian` inputs; other data bring their labels. A `Teacher`, or a
            `ThreeLayer` or Hermite table. Integer labels stay integers unless there is label noise.
        data: A `Dataset`, `Sampler`, `Mixture` or `Gaussian`.
        loss: `loss(output, label)` of one sample. By default half the squared error.
        first_layer: Picks from the model the matrix `W`, or a tuple of them, through which alone it
            reads `x`. The theory and the lazy matrix need one. It is usually found without help.
        init: Maps a key to a model like `model`, so that each run draws its own start. By default
            every run starts from `model`.
        random_frame: Each run draws the teacher's `basis` uniformly. Entrywise optimizers such as
            Adam behave differently on a teacher that lies along the axes.
        trainable: The parameters that are trained, as in `hf.train`.
        sector_weights: Five factors on the Hermite sectors of the training loss. They need a
            `ThreeLayer` with `he2` links, the default loss and the population risk.
    """

    # Each route knows the kind of data that it serves, and whether there is a teacher or a reader.
    teacher: Any
    data: Any
    loss: Loss
    init: Callable[[PRNGKeyArray], PyTree] | None
    sector_weights: Float[Array, " 5"] | None
    parameters: PyTree = eqx.field(repr=False)
    rebuild: Rebuild = eqx.field(repr=False)
    random_frame: bool = eqx.field(static=True)
    trainable: Selection = eqx.field(static=True)
    dimension: int = eqx.field(static=True, repr=False)
    _reader: Reader | None = eqx.field(repr=False)
    _first_layer: tuple[int, ...] | None = eqx.field(static=True, repr=False)

    def __init__(
        self,
        model: PyTree,
        teacher: Target | None = None,
        data: AbstractData | None = None,
        loss: Loss | None = None,
        first_layer: FirstLayer | None = None,
        *,
        init: Callable[[PRNGKeyArray], PyTree] | None = None,
        random_frame: bool = False,
        trainable: Selection = None,
        sector_weights: ArrayLike | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"The model must be callable, but it is a {type(model).__name__}.")
        checks.check_kinds(teacher, data, random_frame)
        self.teacher, self.data = None if teacher is None else as_teacher(teacher), data
        self.loss = half_squared_error if loss is None else loss
        self.init, self.random_frame = init, bool(random_frame)
        self.trainable = tuple(trainable) if isinstance(trainable, list) else trainable
        self.parameters, self.rebuild = split_parameters(model, trainable)
        check_finite("model", self.parameters)
        if sector_weights is not None:
            sector_weights = as_float("sector_weights", sector_weights, 1)
        self.sector_weights = sector_weights
        self._first_layer = named_places(self.parameters, self.rebuild, first_layer)
        self.dimension, self._reader = self._read(data)

    def __check_init__(self) -> None:
        if isinstance(self.data, Gaussian):
            checks.check_dimension(self)
        checks.check_start(self)
        checks.check_loss(self)
        if self.sector_weights is not None:
            check_positive("sector_weights", self.sector_weights, allow_zero=True)
            exact = self.data.samples is None and self.has_exact_risk
            if len(self.sector_weights) != SECTORS or not exact:
                raise ValueError(
                    "sector_weights takes one factor for each order from 0 to 4, and needs a "
                    "ThreeLayer with he2 links, a teacher that is one too or a Hermite table, the "
                    "default loss, and hf.Gaussian(samples=None)."
                )

    @property
    def model(self) -> PyTree:
        """The model that was given."""
        return self.rebuild(self.parameters)

    def with_data(self, data: AbstractData) -> "Task":
        """The same model and loss on other data. Only `Gaussian` data keep the teacher."""
        teacher = self.teacher if isinstance(data, Gaussian) else None
        checks.check_kinds(teacher, data, random_frame=False)
        dimension, reader = self._read(data)
        changes = {"teacher": teacher, "data": data, "dimension": dimension, "_reader": reader}
        changed = self._replace(**changes, random_frame=self.random_frame and teacher is not None)
        changed.__check_init__()
        return changed

    def twin(self, pooled: bool = False) -> "Task":
        """The same task on a `Mixture` with the share, mean and covariance of each real class.

        These come from the training examples alone. The twin has as many samples and the same batch
        size. Its `test_loss` is on new samples of the mixture; `TestLoss(task)` scores real ones.

        Args:
            pooled: Gives all classes their average covariance, so that only the means differ.
        """
        if not isinstance(self.data, Dataset):
            kind = type(self.data).__name__
            raise TypeError(f"A twin is made from a hf.Dataset, but this task has a {kind}.")
        return self.with_data(twin_of(self.data, pooled))

    def examples(self, key: PRNGKeyArray, count: int) -> Examples:
        """`(x, y)` for `count` new samples, or for at most that many of a `Dataset`."""
        frame_key, data_key = jax.random.split(key)
        return self.data.draw(self, self.instance(self.rebuild, frame_key), data_key, count)

    def draw(self, key: PRNGKeyArray) -> tuple[PyTree, Instance]:
        """The initial parameters of one run, and its instance."""
        start_key, frame_key = jax.random.split(key)
        parameters, rebuild = self.parameters, self.rebuild
        if self.init is not None:
            parameters, rebuild = split_parameters(self.init(start_key), self.trainable)
        return parameters, self.instance(rebuild, frame_key)

    def instance(self, rebuild: Rebuild, frame_key: PRNGKeyArray) -> Instance:
        """The instance of a run whose model has the fixed arrays of `rebuild`."""
        shape, dtype = (self.k, self.dimension), self.dtype
        if self.teacher is None:
            frame = jnp.zeros(shape, dtype)
        elif self.random_frame:
            frame = row_basis(normals(frame_key, shape, dtype))[1]
        else:
            frame = self.teacher.frame(self.dimension).astype(dtype)
        root, basis = jnp.eye(self.k, dtype=dtype), frame
        if self.teacher is not None and self.data.variances is not None:
            root, basis = row_basis(frame * self.data.scales(dtype))
        return Instance(eqx.filter(rebuild, eqx.is_array), frame, basis, root)

    def rebuild_of(self, fixed: PyTree) -> Rebuild:
        """The map from parameters to a model, for the run whose `Instance.fixed` this is."""
        return eqx.combine(fixed, self.rebuild)

    def teacher_of(self, instance: Instance) -> Teacher | None:
        """The teacher on the frame of one run."""
        if self.teacher is None:
            return None
        return eqx.tree_at(lambda t: t.basis, self.teacher, instance.frame, is_leaf=_is_none)

    def score(self, output: PyTree, label: PyTree) -> Float[Array, ""]:
        """The loss of one sample."""
        return jnp.asarray(self.loss(output, label), self.dtype).squeeze()

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the inputs that are drawn and of the losses: that of the first layer."""
        leaves = jax.tree.leaves(self.parameters, is_leaf=_is_none)
        chosen = [leaves[i] for i in self._first_layer or range(len(leaves))]
        return jnp.finfo(jnp.result_type(jnp.float32, *jax.tree.leaves(chosen))).dtype

    @property
    def k(self) -> int:
        """The number of coordinates that the teacher reads."""
        return 0 if self.teacher is None else self.teacher.k

    @property
    def noisy(self) -> int:
        """How many standard normals make up the label noise of a sample."""
        if self.teacher is None or not self.data.noise:
            return 0
        return jax.eval_shape(self._clean_label, jnp.zeros(self.k, self.dtype)).size

    def label(self, z: Float[Array, " k"], noise: Float[Array, " noisy"]) -> Array:
        """The teacher's label, with `noise` scaled and added. For a mixture `z` is the class."""
        if self.teacher is None:
            return self.data.labels[z[0]]
        label = self._clean_label(z)
        if self.data.noise:
            return label.astype(z.dtype) + self.data.noise * noise.reshape(label.shape)
        return label if jnp.issubdtype(label.dtype, jnp.integer) else label.astype(z.dtype)

    # The rest is for Gaussian data that the model reads only as `h = W x`.

    @property
    def has_first_layer(self) -> bool:
        """Whether the data are Gaussian or a mixture, and the model reads them only as `W x`."""
        return self._reader is not None

    def require_first_layer(self, user: str) -> Reader:
        """The model's first layer. Without one, `user` refuses the task."""
        if self._reader is not None:
            return self._reader
        if not isinstance(self.data, Gaussian | Mixture):
            twin = ", or give it task.twin()" if isinstance(self.data, Dataset) else ""
            raise ValueError(
                f"{user} needs hf.Gaussian or hf.Mixture data, but this task has a "
                f"{type(self.data).__name__}. Use hf.Simulate(){twin}."
            )
        raise ValueError(
            f"{user} needs a model that reads x only through first_layer, as h = W x, with a "
            "trainable W in float32 or float64. A skip connection from x, a convolution, a norm of "
            "x, or a constraint on W or another use of it breaks that form. hf.Simulate() takes "
            "any model on a finite number of samples."
        )

    @property
    def reader(self) -> Reader:
        """The model's first layer."""
        return self.require_first_layer("This computation")

    @property
    def has_exact_risk(self) -> bool:
        """Whether the test loss is a sum of Hermite sector errors that are known in closed form."""
        if self.teacher is None or not self.has_first_layer:
            return False
        target = self.teacher.target
        is_table = isinstance(target, HermiteTable) and self.data.variances is None
        is_default = self.loss is half_squared_error and _is_quartic(self.parameters)
        return is_default and (_is_quartic(target) or is_table)

    @property
    def unsampled(self) -> "Task":
        """The task without its number of samples, so that programs which need none are shared."""
        return self._replace(data=self.data.unsampled)

    def build(self, fixed: PyTree, weights: Float[Array, "m columns"], head: PyTree) -> PyTree:
        """A model of the user's type, from one run's `Instance.fixed`, `W` and head."""
        return self.rebuild_of(fixed)(self.reader.join(weights, head))

    def output(self, fixed: PyTree, head: PyTree, h: Float[Array, " m"]) -> PyTree:
        """The model's output on an input with `W x = h`."""
        return self.reader.output(self.rebuild_of(fixed), head, h)

    def sample_loss(self, fixed: PyTree, head: PyTree, h: Array, z: Array, noise: Array) -> Array:
        """The loss of one sample, from `h` and the arguments of `label`."""
        return self.score(self.output(fixed, head, h), self.label(z, noise))

    def _clean_label(self, z: Float[Array, " k"]) -> Array:
        return jnp.asarray(self.teacher.target(z))

    def _read(self, data: AbstractData | None) -> tuple[int, Reader | None]:
        """The length of a Gaussian input, or zero for other data, and the first layer."""
        if isinstance(data, Mixture):
            shape = data.means.shape[1:]
        elif isinstance(data, Gaussian):
            sizes = input_sizes(self.parameters, self.rebuild, self._first_layer)
            shape = (checks.find_dimension(self, data, sizes, self._first_layer is not None),)
        else:
            return 0, None
        x = jax.ShapeDtypeStruct(shape, self.dtype)
        checks.check_call(self.parameters, self.rebuild, x)
        return x.size, find_reader(self.parameters, self.rebuild, self._first_layer, x)

    def _replace(self, **changes: object) -> "Task":
        """A copy with other fields. Unlike `eqx.tree_at`, it reaches the static ones."""
        changed = object.__new__(Task)
        vars(changed).update(vars(self) | changes)
        return changed


def to_teacher(instance: Instance, white: Float[Array, "k n"]) -> Float[Array, "k n"]:
    """The teacher's coordinates `z`, from their white counterparts."""
    return dot(instance.root, white)


def _is_quartic(model: PyTree) -> bool:
    return type(model) is ThreeLayer and model.is_quartic


def _is_none(node: object) -> bool:
    return node is None
