"""The logit observables, as gated functions `f(model, batch, tap)`."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._core.checks import check_choice, check_count
from ...control import Controller
from ..gating.losses import batch_features, supervised_logits
from ..network.decoder import Tap
from ..network.model import LanguageModel, check_controller
from ..text.batches import Batch


class LogitObservable(eqx.Module):
    """Centred logits at a batch's `P` supervised places. Padding gives zeros.

    Target and top-k gather rows of the output matrix and centre those, so they never build the
    logits of the whole vocabulary, and the large offset common to all logits is never formed.

    Args:
        kind: `"target"` is the target's logit less the vocabulary's mean (`D = P`). `"top_k"` is
            the target and the `top_k` best others of one baseline pass, centred over those
            (`D = P * top_k`). `"full"` is every logit, centred (`D = P * (vocabulary - 1)`).
        top_k: How many other tokens the top-k observable keeps.
    """

    kind: str = eqx.field(static=True, default="top_k")
    top_k: int = eqx.field(static=True, default=32)

    def __check_init__(self) -> None:
        check_choice("observable", self.kind, ("target", "top_k", "full"))
        check_count("top_k", self.top_k)

    def prepare(
        self, model: LanguageModel, batch: Batch, controller: Controller | None = None
    ) -> Batch:
        """The batch to observe. A baseline pass, with `controller` attached, fixes the top k."""
        if self.kind == "target":
            return batch
        if self.kind == "full":  # A padded place would cost a whole vocabulary.
            used = np.s_[:, : np.sum(batch.supervised, axis=1).max()]
            cut = {name: getattr(batch, name)[used] for name in ("places", "targets", "supervised")}
            return dataclasses.replace(batch, **cut)
        check_controller(model, controller)
        if self.top_k >= model.config.vocabulary:
            raise ValueError(
                f"top_k is {self.top_k}, but the vocabulary has only {model.config.vocabulary} "
                "tokens. Lower it, or use the full observable."
            )
        rows = [_candidates(model, row, controller, self.top_k) for row in batch]
        return dataclasses.replace(batch, candidates=jnp.concatenate(rows))

    def dimension(self, model: LanguageModel, batch: Batch) -> int:
        """`D`, the number of coordinates that are free after centring."""
        free = {"target": 1, "top_k": self.top_k, "full": model.config.vocabulary - 1}
        return batch.count() * free[self.kind]

    def __call__(
        self, model: LanguageModel, batch: Batch, tap: Tap | None = None
    ) -> Float[Array, "rows places kept"]:
        if self.kind == "top_k" and batch.candidates is None:
            raise ValueError("The top-k observable needs `observable.prepare(model, batch)` first.")
        matrix = model.decoder.unembedding
        features = batch_features(model.decoder, batch, tap, everywhere=True)
        if self.kind == "full":
            rows = matrix - matrix.mean(0)
        elif self.kind == "target":
            rows = matrix[batch.targets][:, :, None] - matrix.mean(0)
        else:
            rows = matrix[batch.candidates]
            rows = rows - rows.mean(2, keepdims=True)
        values = jnp.einsum("...c,...kc->...k", features, rows, precision="highest")
        return jnp.where(jnp.asarray(batch.supervised)[..., None], values, 0)


@eqx.filter_jit
def _candidates(model: LanguageModel, row: Batch, tap: Tap | None, top_k: int) -> Array:
    logits, targets = supervised_logits(model, row, tap)[None], jnp.asarray(row.targets)[..., None]
    others = jnp.where(jnp.arange(logits.shape[-1]) == targets, -jnp.inf, logits)
    return jnp.concatenate([targets, jax.lax.top_k(others, top_k)[1]], axis=-1)
