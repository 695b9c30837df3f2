import collections
import json
import shutil
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import hierflow as hf
from hierflow.runner import load_link, load_run, open_study
from hierflow.runner.store.storage import Packed
from tests.frameworks import nnx
from tests.runner.helpers import write

VERSION_1 = Path(__file__).parents[1] / "data" / "run_v1"


def saved(out, model):
    with open_study(out, "test") as study:
        study.save_model("m", model)
    return load_run(out)


def three_layer(**keywords):
    shapes = [(2, 3), (2,), (2, 3), (2, 2), (2,), (), (2,), (2,)]
    fields = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
    return hf.ThreeLayer(*fields, **keywords)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert type(a) is type(b)
        if eqx.is_array(a):
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            assert getattr(a, "weak_type", None) == getattr(b, "weak_type", None)
            if isinstance(a, jax.Array) and jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
                a, b = jax.random.key_data(a), jax.random.key_data(b)
            assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
        else:
            assert repr(a) == repr(b)


def test_every_kind_of_leaf_comes_back_exactly(tmp_path):
    tree = {
        "keys": [jax.random.key(3), jax.random.key(4, impl="rbg")],
        "weak": (jnp.asarray(0.1), jnp.full(2, 0.1)),
        "half": jnp.asarray([1.5, -2.0], jnp.bfloat16),
        "numpy": [np.float32(0.1), np.array([1 + 2j]), np.zeros((0, 3)), np.array([["a", "é"]])],
        "strided": np.arange(6.0).reshape(2, 3).T,
        "plain": [None, True, 2**70, 0.1, float("nan"), -float("inf"), "text"],
        "a.b": np.array(1),
        "a": {"b": np.array(2)},
        "by number": {0.5: "half", 2: ()},
        "adam": optax.adam(0.1).init(np.ones(2)),
        "ours": (hf.Status.of("diverged", step=3), hf.Evidence.EXACT),
    }
    assert_same(saved(tmp_path, tree).model("m"), tree)


@pytest.mark.parametrize("links", [hf.models.he2, (hf.models.saturating, jnp.tanh), jax.nn.relu])
def test_a_three_layer_needs_no_template(tmp_path, links):
    model = three_layer(links=links, tied=True)
    assert_same(saved(tmp_path, model).model("m"), model)
    stored = load_file(tmp_path / "models" / "m.safetensors")
    assert set(stored) == {"V", "b", "A", "c", "a0", "alpha", "beta"}


def test_a_users_link_is_found_again_and_its_edit_is_reported(tmp_path):
    file = write(tmp_path / "mine.py", "cube = lambda h: h**3")
    run = saved(tmp_path / "run", three_layer(links=load_link(f"{file}:cube")))
    assert run.model("m").links[0](2) == 8
    run = load_run(run.path, trusted=True)
    write(file, "cube = lambda h: h**2")
    with pytest.warns(UserWarning, match="mine.py:cube has changed"):
        run.model("m")
    file.unlink()
    with pytest.raises(TypeError, match="no Python file.*Pass like="):
        run.model("m")


def test_a_lambda_comes_only_from_a_template_that_has_one(tmp_path):
    model = three_layer(links=lambda h: h**3)
    run = saved(tmp_path, model)
    assert_same(run.model("m", like=jax.tree.map(np.zeros_like, model)), model)
    for like in (None, three_layer()):
        with pytest.raises(TypeError, match="<lambda> at 'links.0'.*Pass like="):
            run.model("m", like=like)
    with pytest.raises(ValueError, match=r"V has shape \(2, 3\).*\(1, 2, 3\) in like"):
        run.model("m", like=jax.tree.map(lambda x: np.asarray(x)[None], model))
    with pytest.raises(ValueError, match=r"no model 'other'; it has \['m'\]"):
        run.model("other")


def test_other_libraries_trees(tmp_path):

    class Local(eqx.Module):
        weight: Any
        layout: Any = eqx.field(static=True)

    def make(fill):
        linear = nnx.Linear(2, 2, kernel_init=lambda *_: jnp.full((2, 2), fill), rngs=nnx.Rngs(0))
        local = Local(np.full(2, fill), jax.tree.structure([1, 2]))
        return linear, local, collections.OrderedDict(z=np.array(fill))

    model = make(1.0)
    found = saved(tmp_path, model).model("m", like=make(0.0))
    assert isinstance(found[0], nnx.Linear) and found[1].layout == model[1].layout
    assert_same(jax.tree.leaves(found), jax.tree.leaves(model))


def test_what_cannot_be_stored_is_refused_by_path(tmp_path):
    with open_study(tmp_path, "test") as study:
        with pytest.raises(TypeError, match="set at 'a.0'"):
            study.stage("one", lambda: {"a": [{1}]})
        with pytest.raises(TypeError, match="'two' must return plain data.*'f'"):
            study.stage("two", lambda: {"f": lambda: 0})


def test_a_version_1_folder_opens_and_resumes(tmp_path):
    run = load_run(VERSION_1)
    assert run.answer == "It is 2." and run.summary == {"value": 2, "limit": [1.0, np.inf]}
    assert run.tables == {"rows": [{"name": "=1", "value": 0.1}]}
    assert run.arrays["curve"].tolist() == [1.0, 0.5]
    assert_same(run.model("teacher"), hf.models.hierarchy_teacher(links=hf.models.saturating))

    copy = shutil.copytree(VERSION_1, tmp_path / "run")
    with open_study(copy, "example", options={"steps": 2}, resume=True) as study:
        assert study.stage("curve", pytest.fail)["curve"].tolist() == [1.0, 0.5]
        assert study.iterate("loop", 0, pytest.fail, 2) == 2

    config = copy / "config.json"
    config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(ValueError, match="format version 2.*Upgrade"):
        load_run(copy)


def test_a_version_2_checkpoint_opens_and_any_damage_to_it_is_noticed(tmp_path):
    original = VERSION_1.with_name("checkpoint_v2.safetensors")
    assert Packed.load(original, "checkpoint").unpack()["curve"].tolist() == [1.0, 0.5]
    content, path = original.read_bytes(), tmp_path / "damaged.safetensors"
    for damaged in (
        content[:-8] + bytes(8),
        content.replace(b"4096", b"4097"),
        content.replace(b"F64", b"I64"),
        content.replace(b"crc32", b"crc33"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged.safetensors is damaged.*checksum"):
            Packed.load(path, "checkpoint")


def test_shared_variables_are_still_shared_after_a_round_of_a_loop(tmp_path):
    from tests.dynamics.test_kinds_of_model import Tied  # It skips where Flax NNX is missing.

    with open_study(tmp_path, "test") as study:
        model = study.iterate("loop", Tied(), lambda model, _: model, 1)
    assert model.head.embedding is model.embed.embedding


RELEASED = VERSION_1.with_name("run_0_1")


def test_a_record_whose_class_is_gone_opens_as_a_dict_and_is_computed_again(tmp_path):
    run = load_run(RELEASED)
    curves = run.model("curves")
    assert type(curves) is dict and curves["overlap"][0, 0, 0] == pytest.approx(0.3)
    assert isinstance(curves["kernels"], hf.dmft.Kernels)
    assert curves["status"].name == "unreliable"
    assert run.model("rule")["power"] == 0.5
    assert run.model("frozen").test_loss[0] == 0.75
    assert run.model("mlp")(jnp.ones(2)).shape == (1,)
    weights = {"W": jnp.eye(2)}
    assert hf.muon(0.1, momentum=0.9).update(weights, run.model("muon"))[1].count == 1

    copy = shutil.copytree(RELEASED, tmp_path / "run")
    for compute in (lambda *_: "new", pytest.fail):
        with open_study(copy, "example", resume=True) as study:
            assert study.stage("curves", compute) == "new"
            assert isinstance(study.stage("kernels", pytest.fail), hf.dmft.Kernels)
            assert study.iterate("loop", None, compute, 1) == "new"


def restored(tree, old, new, trusted=False):
    """The tree from a file in which the text `old` reads `new`."""
    packed = Packed.of(tree)
    text = json.dumps(packed.structure)
    assert old in text
    return Packed(json.loads(text.replace(old, new)), packed.tensors, {}).unpack(trusted=trusted)


def test_a_class_that_moved_or_changed_its_fields_still_opens(monkeypatch):
    kick, here = hf.dmft.Kick(2), "hierflow.dmft:Kick"
    assert_same(restored(kick, here, "hierflow.dmft.elsewhere:Kick"), kick)
    assert restored(kick, '"mixing"', '"blend"') == {"step": 2, "blend": None, "teacher": None}

    def upgrade(fields):
        return {"mixing": fields.pop("blend"), **fields}

    monkeypatch.setattr(hf.dmft.Kick, "_upgrade_stored", staticmethod(upgrade), raising=False)
    assert restored(kick, '"mixing"', '"blend"').mixing is None


def test_a_stored_model_runs_a_users_file_only_if_it_is_trusted(tmp_path):
    marker, model = tmp_path / "ran", three_layer(links=jnp.tanh)
    file = write(tmp_path / "mine.py", f"open({str(marker)!r}, 'w').close()\ntanh = lambda h: h")
    packed = Packed.of(model)
    structure = json.dumps(packed.structure).replace("jax.numpy:tanh", f"{file}:tanh")
    saved(tmp_path / "run", model)
    Packed(json.loads(structure), packed.tensors, {}).save(
        tmp_path / "run" / "models" / "m.safetensors", "model"
    )
    with pytest.raises(TypeError, match="mine.py.*trusted=True.*like="):
        load_run(tmp_path / "run").model("m")
    assert_same(load_run(tmp_path / "run").model("m", like=model), model)
    assert not marker.exists()
    assert load_run(tmp_path / "run", trusted=True).model("m").links[0](3) == 3 and marker.exists()
    for outside in ("colorsys:rgb_to_hsv", "math:tanh", "hierflow.runner.specs:os.getcwd"):
        with pytest.raises(TypeError, match="trusted=True"):
            restored(model, "jax.numpy:tanh", outside)


def test_a_folder_of_release_0_2_opens_whole_and_resumes(tmp_path):
    run = load_run(VERSION_1.with_name("run_0_2"))
    soap, hermite = run.model("soap"), run.model("hermite")
    assert soap["rule"].refresh_every == run.model("shampoo").refresh_every == 10
    np.testing.assert_allclose(soap["state"].matrices["W"].momentum[0], 0.05 * np.eye(2), 1e-6)
    assert not any(isinstance(each, dict) for each in hermite.values())
    np.testing.assert_allclose(hermite["report"].sector_errors.sum(), hermite["report"].risk, 1e-6)

    copy = shutil.copytree(run.path, tmp_path / "run")
    with open_study(copy, "example", dtype="float32", resume=True) as study:
        sweep = study.stage("sweep", pytest.fail)
    np.testing.assert_allclose(sweep.risks[:, 0], [0.53277469, 0.25464717], 1e-6)


def test_a_task_of_0_2_still_trains(tmp_path):
    saved(tmp_path / "run", jnp.zeros(1))
    shutil.copy(
        VERSION_1.parent / "task_0_2.safetensors", tmp_path / "run" / "models" / "m.safetensors"
    )
    task = load_run(tmp_path / "run").model("m")
    with jax.enable_x64(False):
        run = hf.evolve(task, optax.sgd(0.1), steps=1, key=jax.random.key(0), method=hf.Simulate(1))
    np.testing.assert_allclose(run.test_loss.mean, [1.6020709, 1.2483059], rtol=1e-5)
