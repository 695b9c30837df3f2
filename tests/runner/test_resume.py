import builtins
import functools
import io
import operator
import signal
import time

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import hierflow as hf
from hierflow.runner import load_run, open_study, run_recipe
from hierflow.runner.store.storage import Packed
from tests.runner.helpers import finish, start, write

TRAINING = '''
    """Trains an ensemble with Muon in chunks, and can be made to wait before one of them."""
    import time
    from pathlib import Path
    import jax
    import hierflow as hf

    def run(options, study):
        init = jax.vmap(lambda key: hf.ThreeLayer.init(key, 3, (2, 1)))
        models = study.stage("init", lambda: jax.jit(init)(jax.random.split(study.key, 3)))
        objective = hf.dynamics.FreshBatches(hf.models.hierarchy_teacher(), 8, 3)
        optimizer = hf.muon(0.01, momentum=0.9)

        def advance(run, index):
            with open("rounds", "a") as log:
                log.write(str(index))
            if Path(f"wait-{index}").exists():
                Path(f"wait-{index}").rename("waiting")
                time.sleep(600)
            return hf.train_ensemble(
                models, objective, optimizer, 100, key=study.key, resume=run, mesh=study.mesh
            )

        run = study.iterate("train", None, advance, 4)
        study.arrays(loss=run.records["loss"], V=run.model.V)
'''


def test_a_killed_and_an_interrupted_study_resume_bit_for_bit(tmp_path, monkeypatch):
    # A shell that starts the tests in the background has its children ignore Ctrl-C.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    write(tmp_path / "training.py", TRAINING)

    def launch(out):
        return start("run", "training.py", "--out", out, "--devices", 2, "--resume", cwd=tmp_path)

    def stop_at(index, how):
        (tmp_path / f"wait-{index}").touch()
        process = launch("broken")
        while process.poll() is None and not (tmp_path / "waiting").exists():
            time.sleep(0.05)
        try:
            with pytest.raises(BlockingIOError), open_study(tmp_path / "broken", "other"):
                pass
        finally:
            process.send_signal(how)
            (output,) = finish(process)
        (tmp_path / "waiting").unlink()
        return process.returncode, output

    try:
        assert stop_at(1, signal.SIGKILL)[0] == -signal.SIGKILL
        status, output = stop_at(3, signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert status == 130 and "--resume" in output and "Traceback" not in output
    outputs = finish(launch("broken"))
    assert (tmp_path / "rounds").read_text() == "01" + "123" + "3", outputs
    monkeypatch.chdir(tmp_path)
    run_recipe("training.py", "whole", devices=2)

    resumed, whole = (load_run(tmp_path / name) for name in ("broken", "whole"))
    assert whole.arrays["loss"].shape == (3, 401) and np.isfinite(whole.arrays["loss"]).all()
    for name, array in whole.arrays.items():
        assert resumed.arrays[name].tobytes() == array.tobytes()
    assert resumed.notes == []


def test_a_loop_whose_state_holds_a_lambda_can_start_from_a_placeholder(tmp_path):
    def loop(study, stop):
        def advance(state, index):
            if index == stop:
                raise KeyboardInterrupt
            history = np.append([] if state is None else state["history"], index)
            return {"history": history, "link": lambda h: h, "key": jax.random.key(index)}

        return study.iterate("loop", None, advance, 4)

    with pytest.raises(KeyboardInterrupt), open_study(tmp_path, "test") as study:
        loop(study, stop=2)
    with open_study(tmp_path, "test", resume=True) as study:
        state = loop(study, stop=1)
    assert state["history"].tolist() == [0, 1, 2, 3] and state["key"] == jax.random.key(3)


def test_stage_names_that_look_alike_on_disk_stay_apart(tmp_path):
    names = ["a/b", "a-b", "A-b", "a b", "", "é" * 300]
    for resume in (False, True):
        with open_study(tmp_path, "test", resume=resume) as study:
            found = [study.stage(n, pytest.fail if resume else lambda n=n: n) for n in names]
        assert found == names


def test_a_warning_from_within_a_stage_survives_resuming(tmp_path):
    with open_study(tmp_path, "test") as study:
        study.stage("outer", lambda: study.stage("inner", lambda: study.note("Diverged.")))
    with open_study(tmp_path, "test", resume=True) as study:
        study.stage("outer", pytest.fail)
    assert load_run(tmp_path).notes == ["Diverged."]


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x


class Constant(eqx.Module):
    value: float = eqx.field(static=True)

    def __call__(self):
        return self.value


CELLS = {
    "a closure": lambda x: lambda: x,
    "a whole number": lambda x: (lambda n: lambda: n)(int(x)),
    "text": lambda x: (lambda text: lambda: float(text))(str(x)),
    "a long array": lambda x: functools.partial(np.sum, np.pad([x], 5000)),
    "a dict": lambda x: functools.partial(operator.itemgetter("a"), {"a": jax.numpy.asarray(x)}),
    "an object": lambda x: functools.partial(Scaled(x), 1),
    "a jitted function": lambda x: jax.jit(lambda: x),
    "an optimizer": lambda x: functools.partial(lambda o: o.update(-1, ())[0], optax.scale(-x)),
    "a static field": lambda x: eqx.filter_jit(Constant(x)),
    "an injected schedule": lambda x: functools.partial(
        lambda o: o.init(0.0).hyperparams["step_size"],
        optax.inject_hyperparams(optax.scale)(optax.constant_schedule(x)),
    ),
    "a global": lambda x: eval("lambda: (lambda: x)()", {"x": x}),
    "the code": lambda x: eval(f"lambda: {x}", {}),
    "a method": lambda x: eval("lambda: C().f()", {"C": type("C", (), {"f": lambda _: x})}),
}


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_a_stage_is_computed_again_only_if_what_it_reaches_has_changed(tmp_path, capsys, cell):
    def attempt(x, **flags):
        with open_study(tmp_path, "test", resume=True, **flags) as study:
            return study.stage("s", cell(x)), "s: restored" in capsys.readouterr().err

    assert [attempt(1.0), attempt(1.0), attempt(2.0)] == [(1, False), (1, True), (2, False)]
    assert attempt(3.0, keep_stages=True) == (2, True) and "changed" in load_run(tmp_path).notes[0]


def test_a_sweep_follows_its_loss_and_its_data_and_a_log_is_no_input(tmp_path):
    model, calls = eqx.nn.Linear(1, "scalar", use_bias=False, key=jax.random.key(0)), []

    def attempt(scale, label):
        with open_study(tmp_path, "test", resume=True) as study:
            data = hf.Dataset(np.zeros((2, 1)), np.full(2, label))
            task = hf.Task(model, data=data, loss=lambda out, y: scale * (out - y) ** 2)
            tune = hf.task.Tuning(1, [0.1], key=study.key, method=hf.Simulate(1), mesh=study.mesh)
            return study.stage("s", lambda: calls.append(1) or tune(task, optax.sgd)).risks[0, 0]

    assert [attempt(1.0, 1.0), attempt(1.0, 1.0), len(calls)] == [1, 1, 1]
    assert [attempt(5.0, 1.0), attempt(5.0, 2.0)] == [5, 20]


def test_a_loop_starts_again_after_its_data_or_a_file_that_it_names_changed(tmp_path):
    file = str(tmp_path / "data")  # Safetensors opens it in compiled code, unseen by Python.

    def attempt(data, count):
        with open_study(tmp_path / "run", "test", resume=True) as study:
            return study.iterate("loop", 0, lambda x, _: x + data[0] * load_file(file)["x"], count)

    save_file({"x": np.array(1.0)}, file)
    assert [attempt(np.ones(1), 2), attempt(np.full(1, 3.0), 3)] == [2, 9]
    save_file({"x": np.array(10.0)}, file)
    assert attempt(np.full(1, 3.0), 3) == 90


def test_resuming_runs_no_file_that_a_checkpoint_names(tmp_path):
    marker, file = tmp_path / "ran", tmp_path / "mine.py"
    write(file, f"open({str(marker)!r}, 'w').close()\ntanh = lambda h: h")
    with open_study(tmp_path / "run", "test") as study:
        study.stage("s", lambda: jax.numpy.tanh)
        study.iterate("loop", None, lambda *_: jax.numpy.tanh, 1)
    for path in (tmp_path / "run" / "checkpoints").iterdir():
        packed = Packed.load(path, "checkpoint")
        extra = packed.extra | {"variables": {}}
        Packed(packed.structure | {"spec": f"{file}:tanh"}, {}, extra).save(path, "checkpoint")
    with open_study(tmp_path / "run", "test", resume=True) as study:
        assert study.stage("s", lambda: 1) == study.iterate("loop", None, lambda *_: 1, 1) == 1
    assert not marker.exists()


def test_a_study_leaves_open_as_it_found_it(tmp_path):
    before = builtins.open, io.open
    with pytest.raises(KeyError), open_study(tmp_path, "test"):
        raise KeyError
    assert (builtins.open, io.open) == before
