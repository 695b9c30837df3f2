"""Randomness on the host that still follows a JAX key."""

import jax
import numpy as np
from jaxtyping import PRNGKeyArray


def generator_of(key: PRNGKeyArray | None) -> np.random.Generator:
    """A host generator seeded by `key`, or by a fixed seed."""
    return np.random.default_rng(0 if key is None else np.asarray(jax.random.key_data(key)))
