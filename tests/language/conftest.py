import json
from pathlib import Path

import jax
import pytest

import hierflow as hf
from tests.language.helpers import write_checkpoint


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {kind: write_checkpoint(root / kind, kind) for kind in ("gpt2", "llama")}


@pytest.fixture(scope="session")
def gpt2(folders):
    return hf.language.load(folders["gpt2"], dtype="float64")


@pytest.fixture(scope="session")
def llama(folders):
    return hf.language.load(folders["llama"], dtype="float64")


@pytest.fixture(scope="session")
def tiny_reference():
    return json.loads((Path(__file__).parents[1] / "data/tiny_decoders.json").read_text())


@pytest.fixture(scope="session")
def gates(tiny_reference):
    return hf.Controller(*zip(*tiny_reference["gates"]))


@pytest.fixture
def key():
    return jax.random.key(0)
