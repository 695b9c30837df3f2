import signal
import time

import jax
import numpy as np
import pytest

from hierflow.runner import load_run, open_study, run_recipe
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
