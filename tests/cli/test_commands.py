import subprocess
import sys
from pathlib import Path

import jax
import pytest

from hierflow.cli import main
from hierflow.runner import load_run, run_recipe
from hierflow.runner.devices import usable_cores
from tests.runner.helpers import COUNTING, finish, start, write


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HIERFLOW_TRACEBACK", raising=False)
    write(tmp_path / "counting.py", COUNTING)


def test_listing_and_help_import_nothing_heavy():
    code = (
        "import sys; from hierflow.cli import main; main(['list']); main([]); main(['run', '-h'])\n"
        "main(['gates', '--help'])\n"
        "assert not {'jax', 'matplotlib', 'scipy'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "scaling " in done.stdout and "spectral estimator" in done.stdout
    assert "gates" in done.stdout and "--resume" in done.stdout and "diagnose" in done.stdout


def test_copy_gives_a_recipe_and_keeps_an_edited_one(capsys):
    assert main(["copy", "scaling"]) == 0
    assert main(["run", "scaling.py", "--help"]) == 0
    assert "--exponents" in capsys.readouterr().out
    Path("scaling.py").write_text("edited")
    assert main(["copy", "scaling"]) == 1 and Path("scaling.py").read_text() == "edited"
    assert main(["copy", "scaling", "mine.py"]) == main(["copy", "scaling", "--overwrite"]) == 0
    assert Path("scaling.py").read_text() == Path("mine.py").read_text()


def test_options_are_typed_and_repeatable_and_win_over_quick(capsys):
    flags = "--optimizer a:f --quick --rate -2 --optimizer=b.py:g c:h --widths 7 8 --seed 3"
    assert main(["run", "counting.py", *flags.split()]) == 0
    run = load_run("runs/counting-quick")
    optimizers = ["a:f", "b.py:g", "c:h"]
    assert run.config["options"] == dict(steps=5, rate=-2.0, widths=[7, 8], optimizer=optimizers)
    assert run.config["seed"] == 3 and "--quick" in run.notes[0]
    assert "The total is [bold]-10.0[/bold]." in capsys.readouterr().out
    assert main(["run", "counting.py", "--quick", "--steps", "6", "--out", "six"]) == 0
    assert load_run("six").summary["total"] == 3


def test_help_shows_each_options_docstring(capsys):
    assert main(["run", "counting.py", "--help"]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("Adds <numbers>.", "100% of them", "--dtype"))


def test_the_precision_holds_from_the_first_line_of_a_recipe_to_its_last():
    write(Path("single.py"), COUNTING + '\n    DTYPE = "float32"')
    summary = run_recipe("single.py", "a").summary
    assert (summary["dtype"], summary["at_import"]) == ("float32", "float32")
    assert jax.config.jax_enable_x64
    with jax.enable_x64(False):
        summary = run_recipe("single.py", "b", dtype="float64").summary
    assert (summary["dtype"], summary["at_import"]) == ("float64", "float64")


def test_every_core_is_a_device_by_default(tmp_path, monkeypatch, all_cores):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES", raising=False)
    monkeypatch.setenv("XLA_FLAGS", "")
    (output,) = finish(start("run", "counting.py", "--platform", "cpu", cwd=tmp_path))
    summary = load_run("runs/counting").summary
    assert summary["devices"] == usable_cores() and summary["dtype"] == "float64", output


@pytest.mark.parametrize(
    "command, message",
    [
        ("run", "Name a recipe"),
        ("run scalling", "Did you mean scaling?"),
        ("run absent.py", "no recipe file at absent.py"),
        ("run counting.py --rate nan", "--rate must be finite"),
        ("run counting.py --rate inf", "--rate must be finite"),
        ("run counting.py --seed -1", "seed must be at least 0"),
        ("run counting.py --seed 4294967296", "seed must be below"),
        ("run counting.py --platform tpu", "'tpu' was asked for"),
        ("run counting.py --devices 99", "99 devices were asked for"),
        ("run counting.py --resume --overwrite", "not both"),
        ("run counting.py --processes 2", "together"),
        ("run counting.py --coordinator 127.0.0.1 --processes 2 --process-id 0", "HOST:PORT"),
        ("run counting.py --coordinator 127.0.0.1:1 --processes 2 --process-id 2", "from 0 to 1"),
        ("run scaling --exponents 0.5", "--exponents must be above 1/2"),
        ("copy scaling absent/mine.py", "no folder absent"),
    ],
)
def test_a_users_error_is_one_line_and_writes_nothing(capsys, command, message):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("runs").exists()


@pytest.mark.parametrize(
    "command", ["fly", "run counting.py --steps many", "run counting.py --step 1"]
)
def test_bad_usage_names_the_word(capsys, command):
    assert main(command.split()) == 2
    assert ("fly" if command == "fly" else "--step") in capsys.readouterr().err


@pytest.mark.parametrize(
    "source, message",
    [
        ("x = 1", "no function run(options, study)"),
        ("def run(:", "SyntaxError"),
        ("class Options: pass", "must be a dataclass"),
        (COUNTING.replace("rate: float", "seed: float"), "leave ['seed'] to the runner"),
        (COUNTING.replace('{"steps"', '{"stpes"'), "sets ['stpes']"),
        ("DTYPE = 'half'", '"float32" or "float64"'),
    ],
)
def test_a_malformed_recipe_is_explained(capsys, source, message):
    write(Path("bad.py"), source)
    assert main(["run", "bad.py", "--quick"]) == 1
    assert message in capsys.readouterr().err


def test_a_fault_in_a_users_recipe_gives_its_line_and_a_way_on(capsys):
    Path("fail").touch()
    assert main(["run", "counting.py"]) == 1
    shown = capsys.readouterr().err
    assert "KeyError: 'lost'" in shown and "counting.py, line 20" in shown
    assert "continue with --resume" in shown and "Traceback" not in shown
    assert main(["run", "counting.py", "--resume", "--traceback"]) == 1
    assert "Traceback" in capsys.readouterr().err


def test_gates_is_handed_over(capsys):
    assert main(["gates", "--help"]) == 0
    assert "diagnose" in capsys.readouterr().out
