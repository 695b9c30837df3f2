"""A learning problem, described once for simulation, theory and spectra."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._core.checks import check_finite
from .._core.parameters import Changes, Rebuild, split_parameters
from .._core.patterns import Selection
from .._core.trees import describe, replaced
from ..models.losses import half_squared_error
from ..models.teachers import Target
from .calling import Apply, Call, Learner, Loss
from .checks import check_loss
from .data.base import AbstractData, Examples
from .gaussian.mixture import twin_of
from .gaussian.reader import FirstLayer
from .linearised import Linearised, expansion_about


class Instance(NamedTuple):
    """What one run has besides its parameters.

    Attributes:
        fixed: The arrays of the model that are not trained, its state among them.
        frame: What the data draw for the run, such as a teacher's directions.
    """

    fixed: PyTree
    frame: Any


class Task(eqx.Module):
    """A model, its data and a loss. `evolve` simulates or predicts its training.

    Nothing is rescaled: the model and the number of samples are at your own sizes.

    Args:
        model: An Equinox or Flax NNX module or any callable pytree, which is called on one example.
            Dropout gets its `key=`. With Equinox's BatchNorm, give the pair `(network, state)`. An
            NNX model with BatchNorm or dropout in training mode is called on the whole batch.
        teacher: Labels `Gaussian` inputs; other data bring their labels. A `Teacher`, or a
            `ThreeLayer` or Hermite table. Integer labels stay integers unless there is label noise.
        data: A `Dataset`, `Sampler`, `Mixture`, `Gaussian`, or your own `AbstractData`.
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
        apply: For any other model, such as Flax Linen's variables: `apply(model, x, key, training)`
            on a batch gives `(outputs, model)`. `training` is false on held-out examples.
        penalty: `penalty(model)` is added to what is differentiated, and to no recorded loss.
    """

    data: Any  # Each route knows the kind of data that it serves.
    loss: Loss
    init: Callable[[PRNGKeyArray], PyTree] | None
    parameters: PyTree = eqx.field(repr=False)
    rebuild: Rebuild = eqx.field(repr=False)
    trainable: Selection = eqx.field(static=True)
    call: Call = eqx.field(repr=False)
    penalty: Callable[[PyTree], Array] | None = None
    is_linearised: bool = eqx.field(static=True, default=False)
    _first_layer: FirstLayer | None = eqx.field(default=None, repr=False)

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
        apply: Apply | None = None,
        penalty: Callable[[PyTree], Array] | None = None,
    ) -> None:
        if isinstance(teacher, AbstractData):
            raise TypeError("Pass the data by name, as in hf.Task(model, data=data, loss=loss).")
        self.call, self.loss = Call.of(model, apply), half_squared_error if loss is None else loss
        self.init, self.penalty, self._first_layer = init, penalty, first_layer
        self.trainable = tuple(trainable) if isinstance(trainable, list) else trainable
        self.parameters, self.rebuild = split_parameters(model, trainable)
        self.is_linearised = False
        check_finite("model", self.parameters)
        given: dict[str, Any] = {"teacher": teacher, "sector_weights": sector_weights}
        given["random_frame"] = random_frame or None
        self.data = self._taking(data, {name: x for name, x in given.items() if x is not None})

    def __check_init__(self) -> None:
        if self.init is not None:
            drawn = eqx.filter_eval_shape(lambda key: self.draw(key)[0], jax.random.key(0))
            is_same = jax.tree.structure(drawn) == jax.tree.structure(self.parameters)  # type: ignore[operator]
            if not is_same or describe(drawn) != describe(self.parameters):
                raise ValueError(
                    "init(key) must give a model of the same type, settings and shapes as model, "
                    f"but their parameters are {describe(drawn)} and {describe(self.parameters)}."
                )
        if self.penalty is not None:
            fixed = self._fixed(self.parameters, self.rebuild)
            if shape := jax.eval_shape(self.penalty_of, fixed, self.parameters).shape:
                raise ValueError(f"penalty(model) must be a scalar, but it has shape {shape}.")

    @property
    def model(self) -> PyTree:
        """The model that was given."""
        return self.rebuild_of(self._fixed(self.parameters, self.rebuild))(self.parameters)

    @property
    def teacher(self) -> Any:
        """That of `Gaussian` data, or `None`."""
        return self.data.labelling.get("teacher")

    @property
    def k(self) -> int:
        """The number of coordinates that the teacher reads, or zero without one."""
        return 0 if self.teacher is None else self.teacher.k

    @property
    def dimension(self) -> int:
        """The number of entries of a Gaussian input, or zero for other data."""
        return getattr(self.data, "inputs", 0)

    @property
    def draws_its_start(self) -> bool:
        """Whether runs differ before their first step."""
        return self.init is not None or self.data.labelling.get("random_frame", False)

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the losses, and of the inputs that are drawn."""
        return self.data.dtype_for(self.parameters)

    def with_data(self, data: AbstractData) -> "Task":
        """The same model and loss on other data. Only `Gaussian` data keep the teacher."""
        labelling = self.data.labelling if isinstance(data, type(self.data)) else {}
        return replaced(self, data=self._taking(data, labelling))

    def twin(self, pooled: bool = False) -> "Task":
        """The same task on a `Mixture` with the share, mean and covariance of each real class.

        These come from the training examples alone. The twin has as many samples, the same batch
        size and order, and no augmentation. Its `test_loss` is on new samples of the mixture;
        `TestLoss(task)` scores real ones.

        Args:
            pooled: Gives all classes their average covariance, so that only the means differ.
        """
        return self.with_data(twin_of(self.data, pooled))

    def linearised(self) -> "Task":
        """The same task, with the model replaced by its first-order expansion about each start.

        That is the network with its features frozen. The optimizer sees the same parameters, and
        runs of equal index have the same start, batches and dropout masks as the original's.
        BatchNorm is expanded with all else: only the point of the expansion is held fixed.
        """
        return replaced(self, is_linearised=True).with_data(self.data)

    def examples(self, key: PRNGKeyArray, count: int) -> Examples:
        """`(x, y)` for `count` new samples, or for at most that many of a `Dataset`."""
        return _examples(self.data, key, count)

    def draw(self, key: PRNGKeyArray) -> tuple[PyTree, Instance]:
        """The initial parameters of one run, and its instance."""
        start_key, frame_key = jax.random.split(key)
        parameters, rebuild = self.parameters, self.rebuild
        if self.init is not None:
            parameters, rebuild = split_parameters(self.init(start_key), self.trainable)
        fixed = self._fixed(parameters, rebuild)
        return parameters, Instance(fixed, self.data.draw_frame(frame_key))

    def rebuild_of(self, fixed: PyTree) -> Callable[[PyTree], PyTree]:
        """The map from parameters to a model, for the run whose `Instance.fixed` this is."""
        if not self.is_linearised:
            return self.rebuild.with_arrays(fixed)
        rebuild = self.rebuild.with_arrays(fixed["now"])
        return eqx.Partial(Linearised, rebuild, fixed["start"], self.call)

    def split(self, model: PyTree) -> tuple[PyTree, PyTree]:
        """The parameters and the fixed arrays of a model of this task."""
        if isinstance(model, Linearised):
            return model.parameters, {"now": model.rebuild.arrays, "start": model.start}
        parameters, rebuild = split_parameters(model, self.trainable)
        return parameters, rebuild.arrays

    def outputs(
        self, parameters: PyTree, fixed: PyTree, x: PyTree, key: PRNGKeyArray | None = None
    ) -> tuple[PyTree, Changes]:
        """On a batch, with what the call changes. A key means training mode, and none inference."""
        key, training = jax.random.key(0) if key is None else key, key is not None
        if self.is_linearised:
            return self.rebuild_of(fixed)(parameters).on_batch(x, key, training)
        return self.call(self.rebuild.with_arrays(fixed), parameters, x, key, training)

    def losses(self, model: PyTree, examples: tuple[PyTree, PyTree]) -> Float[Array, " n"]:
        """The loss of each of the examples `(x, y)`, with the model in inference mode."""
        return jax.vmap(self.score)(self.outputs(*self.split(model), examples[0])[0], examples[1])

    def score(self, output: PyTree, label: PyTree) -> Float[Array, ""]:
        """The loss of one sample."""
        return jnp.asarray(self.loss(output, label), self.dtype).squeeze()

    def penalty_of(self, fixed: PyTree, parameters: PyTree) -> Array:
        """The penalty, which gets a model of the user's type even in a linearised task."""
        model = self.rebuild_of(fixed)(parameters)
        network = model.network if self.is_linearised else model
        return jnp.asarray(0 if self.penalty is None else self.penalty(network), self.dtype)

    @classmethod
    def _upgrade_stored(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Version 0.2 stored the teacher and the first layer in the task, and not in its data."""
        if "call" in fields:
            return fields
        names = "teacher", "data", "loss", "init", "random_frame", "trainable", "sector_weights"
        given = {name: fields[name] for name in names} | {"first_layer": fields["_first_layer"]}
        task = cls(fields["rebuild"](fields["parameters"]), **given)
        return dict(vars(task))

    def _fixed(self, parameters: PyTree, rebuild: Rebuild) -> PyTree:
        return expansion_about(parameters, rebuild) if self.is_linearised else rebuild.arrays

    def _taking(self, data: AbstractData | None, labelling: dict[str, Any]) -> AbstractData:
        """The data as part of this task, once they are known to fit it."""
        if not isinstance(data, AbstractData):
            raise TypeError(
                "data must be like hf.Dataset(x, y) or hf.Gaussian(samples=900), but it is a "
                f"{type(data).__name__}."
            )
        learner = Learner(self.parameters, self.rebuild, self.call, self.loss)
        data = data.for_learner(learner, self._first_layer, **labelling)
        if self.is_linearised and data.has_first_layer:
            data = data.without_first_layer("a linearised model")  # type: ignore[attr-defined]
        batch = eqx.filter_eval_shape(_examples, data, jax.random.key(0), 1)
        example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)
        check_loss(learner, example, data.known)
        return data


def _examples(data: AbstractData, key: PRNGKeyArray, count: int) -> Examples:
    frame_key, data_key = jax.random.split(key)
    return data.in_frame(data.draw_frame(frame_key)).draw(data_key, count)
