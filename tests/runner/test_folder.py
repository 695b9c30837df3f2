import errno
import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from hierflow.runner import load_object, load_run, open_study, run_recipe
from hierflow.runner.specs import SOURCES
from tests.runner.helpers import COUNTING, contents, write


def store(out, table="t", **keywords):
    with open_study(out, "test", **keywords) as study:
        study.summary(value=study.stage("s", lambda: table))
        study.table(table, [{"x": 1}])
    return load_run(out)


@pytest.fixture
def recipe(tmp_path):
    return write(tmp_path / "counting.py", COUNTING)


def test_a_run_is_replaced_only_on_request_and_other_files_never(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    others = [write(tmp_path / name, "mine") for name in ("data.csv", "checkpoints/w.safetensors")]
    store(tmp_path, "old")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="finished run of test.*--resume.*--overwrite"):
        store(tmp_path)
    assert contents(tmp_path) == before

    assert store(tmp_path, "new", overwrite=True).summary == {"value": "new"}
    assert not (tmp_path / "old.csv").exists()
    with pytest.raises(FileExistsError, match="data.csv is in the way"):
        store(tmp_path, "data", overwrite=True)
    assert [path.read_text() for path in others] == ["mine", "mine"]


@pytest.mark.parametrize("name", ["config.json", "report.html"])
def test_another_programs_folder_is_left_alone(tmp_path, name):
    write(tmp_path / name, '{"model_type": "gpt2"}')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"{name} is in the way"):
        store(tmp_path, overwrite=True)
    assert contents(tmp_path) == before
    with pytest.raises(FileNotFoundError, match="not a run folder"):
        load_run(tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        store(tmp_path / name)


def test_overwriting_stays_inside_the_folder(tmp_path):
    outside = write(tmp_path / "outside.txt", "mine")
    config = store(tmp_path / "run").config
    config["files"] += ["../outside.txt", str(outside)]
    (tmp_path / "run" / "config.json").write_text(json.dumps(config))
    store(tmp_path / "run", overwrite=True)
    assert outside.exists()


def test_a_study_that_fails_before_storing_anything_changes_nothing(tmp_path):
    store(tmp_path / "old")
    before = contents(tmp_path)
    for out in (tmp_path / "old", tmp_path / "new" / "run"):
        with pytest.raises(KeyError), open_study(out, "test", overwrite=True):
            raise KeyError
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()


def test_a_folder_has_one_writer_at_a_time(tmp_path):
    with open_study(tmp_path, "test"):
        for flag in ("resume", "overwrite"):
            with pytest.raises(BlockingIOError, match="Another process is writing"):
                store(tmp_path, **{flag: True})
    assert store(tmp_path, resume=True).summary == {"value": "t"}


def test_resuming_with_other_options_is_refused_by_name(tmp_path, recipe):
    out = tmp_path / "run"
    run_recipe(recipe, out, steps=4, widths=[5, 6])
    before = contents(out)
    with pytest.raises(ValueError, match="other options") as refusal:
        run_recipe(recipe, out, resume=True, steps=5, widths=(5, 6), seed=1, dtype="float32")
    for change in ("steps was 4 and is now 5", "seed was 0", "dtype was 'float64'"):
        assert change in str(refusal.value)
    assert "widths" not in str(refusal.value) and contents(out) == before


def test_resuming_elsewhere_continues_and_says_so(tmp_path, capsys):
    config = store(tmp_path).config
    assert store(tmp_path, resume=True).notes == []
    config["versions"]["jax"] = "0.0.1"
    (tmp_path / "config.json").write_text(json.dumps(config))
    run = store(tmp_path, "other", resume=True, devices=2)
    assert run.summary == {"value": "t"} and not (tmp_path / "t.csv").exists()
    for shown in (run.notes[0], capsys.readouterr().err, (tmp_path / "report.html").read_text()):
        assert "0.0.1" in shown and "device count was 4 and is now 2" in shown
    assert "device count was 2 and is now 4" in store(tmp_path, resume=True).notes[0]


def test_after_an_edit_stages_are_refused_unless_they_are_kept(tmp_path, recipe):
    out = run_recipe(recipe, tmp_path / "run", steps=4).path
    recipe.write_text(recipe.read_text().replace("steps * options", "steps + options"))
    for _ in range(2):
        before = contents(out)
        with pytest.raises(ValueError, match="counting.py was edited.*sum.*--keep-stages"):
            run_recipe(recipe, out, steps=4, resume=True)
        assert contents(out) == before
        run = run_recipe(recipe, out, steps=4, resume=True, keep_stages=True)
        assert run.summary["total"] == 2 and "counting.py was edited" in run.notes[0]
    (out / "checkpoints" / "sum.safetensors").unlink()
    run = run_recipe(recipe, out, steps=4, resume=True)
    assert run.summary["total"] == 4.5 and run.notes == []


@pytest.mark.parametrize("how", ["spec", "module", "data", "option"])
def test_an_edit_is_seen_in_a_file_that_only_a_skipped_stage_reads(tmp_path, monkeypatch, how):
    monkeypatch.syspath_prepend(tmp_path)
    file = write(tmp_path / "edited_problem.py", "value = 1")
    compute = {
        "spec": lambda: load_object(f"{file}:value"),
        "module": lambda: importlib.import_module(file.stem).value,
        "data": lambda: int(file.read_text()[-1]),
        "option": lambda: 1,
    }[how]

    def attempt(compute, **flags):
        options = {"data": str(file)} if how == "option" else {}
        with open_study(tmp_path / "run", "test", options=options, **flags) as study:
            with (tmp_path / "log").open("a+") as log:  # What a study writes is no input.
                log.write("again")
            (tmp_path / "log").read_text()
            value = study.stage("s", compute)
        # As in a new process.
        sys.modules.pop(file.stem, None)
        SOURCES.pop(str(file), None)
        return value

    assert attempt(compute) == attempt(pytest.fail, resume=True) == 1
    write(file, "value = 2")
    with pytest.raises(ValueError, match=f"{file} was edited"):
        attempt(pytest.fail, resume=True)
    assert attempt(pytest.fail, resume=True, keep_stages=True) == 1


def test_a_copy_of_a_project_resumes_until_its_own_data_are_edited(tmp_path, monkeypatch):
    def attempt(folder, compute):
        monkeypatch.chdir(folder)
        with open_study("run", "test", resume=True) as study:
            return study.stage("s", compute)

    (first := tmp_path / "first").mkdir()
    write(first / "data.txt", "1")
    attempt(first, lambda: Path("data.txt").read_text())
    second = shutil.copytree(first, tmp_path / "second")
    assert attempt(second, pytest.fail) == "1"
    write(second / "data.txt", "2")
    with pytest.raises(ValueError, match="data.txt was edited"):
        attempt(second, pytest.fail)


def test_a_damaged_checkpoint_is_named(tmp_path):
    store(tmp_path)
    checkpoint = tmp_path / "checkpoints" / "s.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:20])
    with pytest.raises(ValueError, match="s.safetensors is truncated.*Delete it"):
        store(tmp_path, resume=True)


def test_a_disk_that_fills_at_any_write_loses_at_most_one_round(tmp_path, monkeypatch):
    def study_in(out, rounds):
        with open_study(out, "test", resume=True) as study:
            total = study.iterate("loop", 0, lambda sum_, i: rounds.append(i) or 10 * sum_ + i, 4)
            study.table("t", [{"total": total}])
            study.summary(total=total)

    failures = 0
    while True:
        out, rounds, writes = tmp_path / str(failures), [], iter(range(failures))

        def sync(_, writes=writes):
            if next(writes, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", sync)
        try:
            study_in(out, rounds)
            break
        except OSError:
            failures += 1
        monkeypatch.setattr(os, "fsync", lambda _: None)
        with pytest.raises(FileNotFoundError, match="unfinished|not a run folder"):
            load_run(out)
        study_in(out, rounds)
        assert load_run(out).summary == {"total": 123} and len(rounds) <= 5
        assert not list(out.rglob(".*"))
    assert failures >= 10


@pytest.mark.parametrize(
    "damage", [b"", b"\0" * 40, b'{"format": "hierflow run", "format_version": 1}']
)
def test_a_damaged_config_is_called_that_and_can_be_overwritten(tmp_path, damage):
    store(tmp_path)
    other = write(tmp_path / "notes.txt", "mine")
    (tmp_path / "config.json").write_bytes(damage)
    for call in (load_run, store, lambda out: store(out, resume=True)):
        with pytest.raises(ValueError, match="config.json is damaged.*--overwrite"):
            call(tmp_path)
    assert store(tmp_path, overwrite=True).summary == {"value": "t"} and other.read_text() == "mine"


def test_a_failed_write_names_its_file(tmp_path):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with open_study(tmp_path, "test") as study:
        study.table("first", [{"x": 1}])
        with pytest.raises(OSError) as caught:
            study.save_file("big.bin", full)
    assert caught.value.filename == str(tmp_path / "big.bin")
    assert caught.value.errno == errno.ENOSPC
