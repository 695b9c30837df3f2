"""One device, four devices and two processes on this machine give the same numbers."""

import inspect
import socket

import jax
import numpy as np
import pytest

from hierflow.runner import load_run, run_recipe
from hierflow.runner.devices import join_cluster
from tests.runner.helpers import COUNTING, contents, finish, start, write

# No count here divides by four.
SHARDED = '''
    """Everything that takes a mesh."""
    from pathlib import Path
    import equinox as eqx
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    from jax.flatten_util import ravel_pytree
    from jax.sharding import NamedSharding, PartitionSpec
    import hierflow as hf

    def run(options, study):
        mesh, random = study.mesh, np.random.default_rng(0)
        first = study.stage("first", lambda: jax.process_count())
        if Path("stop").exists():
            raise KeyboardInterrupt

        shapes = [(2, 3), (2,), (2, 3), (2, 2), (2,), (), (2,), (2,)]
        fields = [0.3 * random.normal(size=(5, *shape)) for shape in shapes]
        models, model = hf.ThreeLayer(*fields), hf.ThreeLayer(*(f[0] for f in fields))
        objective = hf.dynamics.FreshBatches(hf.models.hierarchy_teacher(), 16, 3)
        optimizer = hf.muon(0.003)
        trained = study.iterate("train", None, lambda run, _: hf.train_ensemble(
            models, objective, optimizer, 50, key=study.key, resume=run, mesh=mesh), 1)

        line = eqx.nn.Linear(8, "scalar", use_bias=False, key=study.key)
        task = hf.Task(line, hf.Teacher(lambda z: jnp.tanh(z[0]), k=1), hf.Gaussian(16))
        method = hf.dmft.Closure(101, 3, kernels=False, test_samples=16)
        theory = hf.evolve(task, optax.sgd(0.5), 3, key=study.key, method=method, mesh=mesh)

        x, y = random.normal(size=(7, 3)), random.normal(size=7)

        @eqx.filter_jit
        def products(model, x, y):
            loss = lambda model, example: (model(example[0]) - example[1]) ** 2
            hessian = hf.spectra.hessian(loss, model, (x, y), mesh=mesh)
            kernel = hf.control.ntk_operator(model, x, mesh=mesh)
            return ravel_pytree(hessian.mv(model))[0], kernel.mv(y)

        hessian, tangent = products(model, x, y)
        spread = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        study.arrays(
            loss=trained.records["loss"], V=trained.model.V, dmft=theory.train_loss.mean,
            hessian=hessian, tangent=tangent,
            spread=jax.jit(lambda: jnp.arange(8.0), out_shardings=spread)())
        print("restored", first, "of", jax.process_count())
        study.answer("Finished.")
'''


def two_processes(recipe, tmp_path, *flags):
    """Each process has a folder of its own, as hosts without a shared disk do."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    common = ["--out", "run", "--devices", 2, "--coordinator", address, "--processes", 2, *flags]
    processes = []
    for index in range(2):
        (host := tmp_path / f"host{index}").mkdir(exist_ok=True)
        processes.append(start("run", recipe, *common, "--process-id", index, cwd=host))
    return finish(*processes), [process.returncode for process in processes]


def test_devices_and_processes_agree_and_one_process_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = write(tmp_path / "sharded.py", SHARDED)
    one, four = (run_recipe(recipe, str(count), devices=count) for count in (1, 4))
    (tmp_path / "stop").touch()
    with pytest.raises(KeyboardInterrupt):
        run_recipe(recipe, "host0/run")

    outputs, statuses = two_processes(recipe, tmp_path, "--resume")
    assert statuses == [0, 0], "\n".join(outputs)
    assert all("restored 1 of 2" in output for output in outputs)
    assert ["Finished." in output for output in outputs] == [True, False]
    assert not list((tmp_path / "host1").iterdir())

    two = load_run("host0/run")
    assert "device processes was 1 and is now 2" in two.notes[0]
    assert one.arrays["loss"].shape == (5, 51)
    for name, expected in one.arrays.items():
        assert np.isfinite(expected).all() and np.ptp(expected) > 0
        for run in (four, two):
            np.testing.assert_allclose(run.arrays[name], expected, 1e-10, 1e-12, err_msg=name)


def test_a_refusal_on_the_writing_process_stops_the_other(tmp_path):
    recipe = write(tmp_path / "counting.py", COUNTING)
    out = run_recipe(recipe, tmp_path / "host0" / "run").path
    before = contents(out)
    outputs, statuses = two_processes(recipe, tmp_path)
    assert 0 not in statuses and "already holds a finished run" in outputs[0]
    assert contents(out) == before


@pytest.mark.parametrize(
    "host, options, wanted",
    [
        ("127.0.0.1", {}, [1]),
        ("127.0.0.1", {"devices": 2}, [2, 3]),
        ("127.0.0.1", {"local_devices": (5,)}, [5]),
        ("node7", {}, []),
    ],
)
def test_processes_that_share_a_host_ask_for_different_gpus(monkeypatch, host, options, wanted):
    """No connection is made: the arguments are bound to the signature of JAX's function."""
    signature, seen = inspect.signature(jax.distributed.initialize), {}
    record = lambda *given, **named: seen.update(signature.bind(*given, **named).arguments)
    monkeypatch.setattr(jax.distributed, "initialize", record)
    for name in ("JAX_LOCAL_DEVICE_IDS", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    join_cluster(f"{host}:7321", 2, 1, **options)
    assert list(seen["local_device_ids"] or ()) == wanted
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    join_cluster(f"{host}:7321", 2, 1)
    assert seen["local_device_ids"] is None
