"""Flax NNX for the tests. It imports private parts of JAX, so it can lag behind a new release."""

import pytest


class _MissingNnx:
    """Lets a test file define its modules, and skips each test that goes on to use NNX."""

    Module = object

    def __init__(self, error):
        self.reason = f"Flax NNX does not import with this JAX: {error}"

    def __getattr__(self, name):
        if name.startswith("_") or name == "pytestmark":  # pytest inspects a file's globals.
            raise AttributeError(name)
        pytest.skip(self.reason)


try:
    from flax import nnx
except (ImportError, AttributeError) as error:
    nnx = _MissingNnx(error)
