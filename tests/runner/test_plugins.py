import sys

import numpy as np
import pytest

import hierflow as hf
from hierflow.runner import load_link, load_object, load_optimizer, load_teacher
from tests.runner.helpers import write

PLUGINS = """
    import jax.numpy as jnp
    import optax
    import hierflow as hf

    def product(z): return z[0] * z[1]
    def network(coupling=2.0): return hf.models.hierarchy_teacher(coupling)
    wrapped = hf.Teacher(product, k=4)
    table = hf.models.HermiteTable({(1, 1): 1.0})
    pair = [jnp.tanh, hf.models.he2]
    def summed(h): return h.sum()
    def branching(h): return h if h[0] > 0 else -h
    def descent(learning_rate): return optax.sgd(learning_rate)
    def forgetful(learning_rate): optax.sgd(learning_rate)
    made = optax.sgd(0.1)
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("plugins") / "mine.py", PLUGINS)


def test_each_kind_of_teacher(file):
    x = np.array([2.0, 3.0, 0.5, 1.0])
    assert load_teacher(f"{file}:product", k=2)(x) == 6
    assert load_teacher(f"{file}:table")(x) == pytest.approx(6)
    assert load_teacher(f"{file}:wrapped", k=3).k == 4
    built_in, doubled = load_teacher("hierarchy"), load_teacher(f"{file}:network")
    np.testing.assert_array_equal(doubled.target.A, 2 * np.asarray(built_in.target.A))


def test_links_and_optimizers(file):
    assert load_link("saturating") is hf.models.saturating
    assert load_link(f"{file}:pair")[1] is load_link("he2")
    name, factory = load_optimizer(f"{file}:descent")
    assert name == "mine.py:descent" and factory(0.5).update(2.0, factory(0.5).init(1.0))[0] == -1
    assert load_optimizer("optax:lion")[0] == "optax:lion"


@pytest.mark.parametrize(
    "load, spec, message",
    [
        (load_object, "optax.adam", "module:name"),
        (load_object, "absent.py:f", "no Python file at absent.py"),
        (load_object, "absent_module.inner:f", "no module 'absent_module.inner'"),
        (load_object, "../mine:f", "ends in .py"),
        (load_object, "{}:prodcut", "nothing named 'prodcut'. It defines: product"),
        (load_teacher, "deep", "Unknown teacher 'deep'. Give hierarchy"),
        (load_teacher, "{}:product", "give k"),
        (load_teacher, "{}:pair", "but it is a list"),
        (load_link, "relu", "he2, saturating"),
        (load_link, "{}:summed", "elementwise"),
        (load_link, "{}:branching", "jnp.where"),
        (load_optimizer, "{}:made", "function from a learning rate"),
        (load_optimizer, "{}:forgetful", "returned a NoneType"),
    ],
)
def test_a_bad_spec_is_explained(file, load, spec, message):
    with pytest.raises((ValueError, TypeError, OSError, ImportError), match=message):
        load(spec.format(file))


def test_modules_in_the_current_folder_and_beside_a_file(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    write(tmp_path / "here_for_a_test.py", "value = 1")
    write(tmp_path / "sub" / "beside_for_a_test.py", "value = 2")
    write(tmp_path / "sub" / "json.py", "from beside_for_a_test import value")
    write(tmp_path / "needy_for_a_test.py", "import absent_dependency")
    monkeypatch.chdir(tmp_path)
    path = list(sys.path)
    assert load_object("here_for_a_test:value") == 1
    assert load_object("sub/json.py:value") == 2 and hasattr(sys.modules["json"], "loads")
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        load_object("needy_for_a_test:value")
    assert sys.path == path


def test_shampoo_and_soap_have_bare_names():
    assert load_optimizer("soap") == ("soap", hf.optim.soap)
    with pytest.raises(ValueError, match="Unknown optimizer 'sope'. Give shampoo, soap"):
        load_optimizer("sope")
