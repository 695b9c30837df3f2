"""`hierflow gates`, on a tiny checkpoint, checked against dense algebra and the Python calls."""

import contextlib
import io
import json

import jax
import numpy as np
import pytest
import scipy.special

import hierflow as hf
from hierflow.cli import main
from hierflow.language import Calibration, LogitObservable, Packing, Support, pack
from hierflow.language.duality.setting import draw_split
from tests.language.helpers import SETTINGS, weights, write_checkpoint

PAIRS = [(f"{i:02}?", " yes" if i % 2 else " yep") for i in range(24)]
SUPPORT, CALIBRATION = PAIRS[:8], PAIRS[8:12]
BLOCKS, FAMILIES = ["decoder", "decoder.blocks.1"], ["residual", "foldable"]


def write_pairs(path, pairs):
    path.write_text("prompt;completion\n" + "".join(f"{p};{c}\n" for p, c in pairs))
    return path


def gates(*arguments):
    """The JSON that a successful command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["gates", *map(str, arguments), "--json", "--traceback"]) == 0
    return json.loads(output.getvalue())


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    for name, pairs in {"all": PAIRS, "support": SUPPORT, "calibration": CALIBRATION}.items():
        write_pairs(folder / f"{name}.csv", pairs)
    return folder


@pytest.fixture(scope="module")
def model_flags(folders):
    return ["--model", folders["gpt2"], "--dtype", "float64", "--batch-tokens", 24]


@pytest.fixture(scope="module")
def fitted(work, model_flags):
    flags = ["--examples", work / "all.csv", "--held-out", 8, "--gates", 6, "--steps", 15]
    flags += ["--sites", "residual", "--box", 0.05, "--no-end-token"]
    return gates("fit", *model_flags, *flags, "--out", work / "fitted.safetensors")


@pytest.fixture(scope="module")
def diagnosed(work, model_flags, fitted):
    files = ["--support", work / "support.csv", "--calibration", work / "calibration.csv"]
    flags = ["--calibration-size", 4, "--top-k", 3, "--controller", fitted["out"]]
    flags += ["--blocks", *BLOCKS, "--families", *FAMILIES]
    return gates("diagnose", *model_flags, *files, *flags, "--out", work / "run")


def test_a_fit_lowers_the_held_out_loss_inside_the_box(fitted, gpt2):
    scores, controller = fitted["held_out"], hf.Controller.load(fitted["out"], model=gpt2)
    assert (fitted["usage"]["examples"], scores["usage"]["examples"]) == (16, 8)
    assert scores["loss_change"] < -3 * scores["loss_change_error"] < 0
    assert controller.size == 6 and np.abs(controller.values).max() == 0.05


def test_eval_prints_what_the_python_call_gives(work, model_flags, fitted, gpt2, capsys):
    flags = [*model_flags, "--examples", work / "all.csv", "--controller", fitted["out"]]
    scores = hf.language.evaluate(gpt2, PAIRS, hf.Controller.load(fitted["out"]), batch_tokens=24)
    assert gates("eval", *flags)["loss"] == scores.loss < scores.base_loss
    assert main(["gates", "eval", *map(str, flags)]) == 0
    assert f"gated   {scores.loss:.4f} ± " in capsys.readouterr().out


def test_the_verdict_matches_finite_differences_and_a_dense_solve(diagnosed, fitted, gpt2):
    controller = hf.Controller.load(fitted["out"]).without_identity()
    ids = lambda pairs: np.array([list((p + c).encode()) for p, c in pairs])
    calibration, support = ids(CALIBRATION), ids(SUPPORT)

    @jax.jit
    def forward(decoder, values, tokens):
        seen, gated = {}, controller.with_values(values)

        def one(tokens):
            tap = lambda site, h, mask: seen.setdefault(site, gated(site, h))
            return decoder(tokens[:-1], tap)[2:], [seen[0], seen[1]]

        return jax.vmap(one)(tokens)

    def loss(decoder):
        logs = jax.nn.log_softmax(forward(decoder, controller.values, support)[0])
        return -jax.numpy.take_along_axis(logs, support[:, 3:, None], -1).mean()

    state, targets = np.asarray(controller.values), calibration[:, 3:, None]
    logits, hidden = jax.device_get(forward(gpt2.decoder, state, calibration))
    others = np.where(np.arange(logits.shape[-1]) == targets, -np.inf, logits)
    kept = np.concatenate([targets, np.argsort(-others)[..., :3]], -1)

    def observe(decoder, values):
        chosen = np.take_along_axis(np.asarray(forward(decoder, values, calibration)[0]), kept, -1)
        return scipy.special.log_softmax(chosen, -1) @ (np.eye(4) - 1 / 4)

    gradient = jax.device_get(jax.jit(jax.grad(loss))(gpt2.decoder))
    step = lambda eta: jax.tree.map(lambda w, g: np.asarray(w) - eta * g, gpt2.decoder, gradient)
    field = (observe(step(1e-5), state) - observe(step(-1e-5), state)).ravel() / 2
    nudged = lambda change: observe(gpt2.decoder, state + change).ravel()
    tangent = np.stack([(nudged(e) - nudged(-e)) / 2e-5 for e in 1e-5 * np.eye(6)], 1)
    places = zip(controller.sites, controller.channels.tolist())
    metric = np.diag([np.mean(hidden[site][..., channel] ** 2) for site, channel in places])
    update = np.linalg.solve(tangent.T @ tangent + 1e-4 * metric, tangent.T @ field)
    residual = np.linalg.norm(field - tangent @ update) / np.linalg.norm(field)

    run = hf.runner.load_run(diagnosed["out"])
    np.testing.assert_allclose(run.arrays["metric"], np.diag(metric), rtol=1e-10)
    np.testing.assert_allclose(run.arrays["update"], update, rtol=1e-5)
    assert diagnosed["range_residual"] == pytest.approx(residual, rel=1e-6)
    assert (diagnosed["verdict"], diagnosed["dimension"]) == ("refuted", 4 * 4 * 3)


def test_the_report_says_what_was_used_and_holds_every_control(diagnosed):
    run = hf.runner.load_run(diagnosed["out"])
    assert "Support: 8 examples, 32 supervised tokens. Calibration: 4 examples" in run.answer
    assert diagnosed["support_batches"] == 2 and len(diagnosed["random_gate_residuals"]) == 2
    whole, part = (row["range_residual"] for row in run.tables["blocks"])
    assert whole == pytest.approx(diagnosed["range_residual"]) and abs(whole - part) > 1e-3
    gaps = [row["gap"] for row in run.tables["eta_sweep"]]
    assert gaps[4] / gaps[3] == pytest.approx(10, rel=0.05)
    errors = [row["error"] for row in run.tables["secant"]]
    assert errors[1] / errors[0] == pytest.approx(2, rel=0.05)
    assert "Verdict: refuted" in (run.path / "report.html").read_text()


def test_the_report_advises_on_the_gate_budget(diagnosed):
    run = hf.runner.load_run(diagnosed["out"])
    assert run.answer.count("does not mean a failed fit") == 1 and "Gate budget: " in run.answer
    curve = {row["gates"]: row["residual"] for row in run.tables["budget"][:6]}
    assert list(curve) == [1, 2, 4, 8, 16, 24] and list(diagnosed["gates_needed"]) == FAMILIES
    for row in run.tables["gates_needed"]:
        reached = [gates for gates, residual in curve.items() if residual <= row["goal"]]
        assert not reached or row["residual"] <= min(reached)


def test_a_budget_on_linear_layers_is_what_a_diagnosis_of_those_gates_finds(gpt2):
    """The budget takes rows of the tangent from short rows, and the diagnosis takes columns."""
    support = Support(SUPPORT, "adam", warm_up=3, etas=[])
    seen = Calibration(CALIBRATION, LogitObservable("top_k", 3), size=4)
    wanted = hf.language.Budget("foldable", optimizers={"again": "adam", "sgd": "sgd"})
    budget = hf.language.gate_budget(gpt2, support, seen, wanted, packing=Packing(48))
    options = {"packing": Packing(48), "solver": hf.control.AutoSolver(0.0)}
    options["controls"] = hf.language.Controls(0, 0, None)
    report = hf.language.diagnose_step(
        gpt2, support, seen, hf.language.Gates("foldable", 9), **options
    )
    found, others = budget.residuals["foldable"][9], budget.others
    assert report.diagnosis.range_residual == pytest.approx(budget.fitted["foldable"][9], rel=1e-6)
    assert others["again"]["foldable"][9] == pytest.approx(found) != others["sgd"]["foldable"][9]


def test_one_file_is_split_disjointly_and_the_counts_are_kept(gpt2, key):
    observable = LogitObservable("top_k", 3)
    sets = Support(PAIRS, size=15), Calibration(None, observable)
    split = draw_split(gpt2, *sets, Packing(), (48, 32), key)
    (support, used), (calibration, observed) = split.pack(gpt2, Packing())
    assert observable.dimension(gpt2, calibration) == 8 * 6
    assert str(used).startswith("15 of 24") and str(observed).startswith("4 of 24")
    rows = lambda batch: {tuple(row) for row in batch.tokens[batch.real].reshape(-1, 6)}
    assert len(rows(support) | rows(calibration)) == 19
    with pytest.warns(UserWarning, match="2 calibration example.* also in the support"):
        sets = Support(PAIRS[:10]), Calibration(CALIBRATION, size=4)
        split = draw_split(gpt2, *sets, Packing(), (1, 1), key)
    assert {own.prompt for own in split.observed} == {"10?", "11?"} and split.available[1] == 4


def test_rows_give_the_same_secant_on_one_device_and_on_four(gpt2):
    observable, batch = LogitObservable("target"), pack(gpt2, PAIRS[:5], batch_tokens=6)[0]
    end = hf.Controller([0], [3], [0.05])
    split = hf.control.secant(gpt2, observable, batch, end, chunk_size=1, mesh=hf.device_mesh())
    assert len(batch) == 5
    np.testing.assert_allclose(split.errors, hf.control.secant(gpt2, observable, batch, end).errors)


def test_a_field_locked_fit_follows_the_field_as_its_ledger_says(work, model_flags):
    files = ["--examples", work / "support.csv", "--calibration", work / "calibration.csv"]
    flags = ["--calibration-size", 4, "--top-k", 3, "--gates", 6, "--steps", 2, "--field-locked"]
    first, second = gates("fit", *model_flags, *files, *flags, "--out", work / "locked")["ledger"]
    assert first["converged"] and second["converged"] and first["range_residual"] < 1
    assert first["tracking_error"] == pytest.approx(first["clipped_residual"], rel=1e-6)
    assert first["weight_gap"] == pytest.approx(first["range_residual"], rel=1e-2)


def test_muon_acts_on_the_blocks_and_adam_on_the_tables(gpt2):
    muon = hf.language.weight_optimizer("muon")
    update = jax.jit(lambda model: muon.update(model, muon.init(model), model)[0])(gpt2).decoder
    left, _, right = np.linalg.svd(gpt2.decoder.blocks[0].feed_forward.up.weight, False)
    np.testing.assert_allclose(
        update.blocks[0].feed_forward.up.weight, -8 * left @ right, atol=1e-9
    )
    np.testing.assert_allclose(update.embedding, -np.sign(gpt2.decoder.embedding), atol=1e-6)


def test_generate_compares_with_the_base_model(folders, fitted, gpt2):
    flags = ["--prompt", "007", "--max-tokens", 8, "--controller", fitted["out"], "--compare"]
    result = gates("generate", "--model", folders["gpt2"], "--dtype", "float64", *flags)
    gated = hf.language.generate(gpt2, "007", hf.Controller.load(fitted["out"]), max_tokens=8)
    assert result["text"] == gated.text
    assert result["base"]["text"] == hf.language.generate(gpt2, "007", max_tokens=8).text


def test_compose_says_what_was_clipped_and_inspect_shows_it(tmp_path, capsys):
    hf.Controller([0, 1], [2, 3], [0.04, -0.01]).save(first := tmp_path / "a")
    hf.Controller([0, "1.input"], [2, 3], [-0.03, 0.02]).save(second := tmp_path / "b")
    total = gates("compose", first, second, "--weights", 1, -1, "--out", tmp_path / "c")
    assert total["clipped"] == [{"site": 0, "channel": 2, "sum": pytest.approx(0.07)}]
    assert total["clipped_norm"] == pytest.approx(0.02 / np.linalg.norm([0.07, 0.01, 0.02]))
    shown = gates("inspect", tmp_path / "c")
    assert [gate["value"] for gate in shown["largest"]] == [0.05, -0.02, -0.01]
    assert (shown["gates"], shown["on_box"]) == (3, pytest.approx(1 / 3))
    assert main(["gates", "inspect", str(tmp_path / "c")]) == 0
    assert "33% of the gates on it" in capsys.readouterr().out


def test_truncation_reaches_the_json(work, model_flags, tmp_path):
    file = write_pairs(tmp_path / "long.csv", [("x" * 30 + p, c) for p, c in SUPPORT])
    result = gates("eval", *model_flags, "--examples", file, "--max-length", 7)
    assert result["usage"]["truncated"] == 8 and "line 2, line 3" in result["notes"][0]


@pytest.mark.parametrize(
    "command, message",
    [
        ("eval --model OTHER --examples FILE --controller FITTED", "is for another model"),
        ("inspect FITTED --model OTHER", "is for another model"),
        ("eval --model ./absent --examples FILE", "no model folder at absent"),
        ("eval --model MODEL --examples absent.csv", "no example file at absent.csv"),
        ("fit --model MODEL --examples FILE --out FITTED", "exists. Give another --out"),
        ("fit --model MODEL --examples FILE --out no/folder", "there is no folder no"),
        ("fit --model MODEL --examples FILE --out new --gates 65", "only 64 channels"),
        (
            "fit --model MODEL --examples FILE --out new --eta 1",
            "only to a fit with --field-locked",
        ),
        ("fit --model MODEL --examples FILE --out new --held-out 24", "leaves none"),
        ("fit --model MODEL --examples FILE --out new --gates 2 --controller FITTED", "not both"),
        ("diagnose --model MODEL --support FILE --optimizer lion", "'sgd', 'adam', 'muon'"),
        ("diagnose --model MODEL --support FILE --top-k 264", "vocabulary has only 264"),
        ("diagnose --model MODEL --support FILE --families mlp", "no site 'mlp'"),
        ("diagnose --model MODEL --support FILE --box auto", "for an ordinary fit"),
        ("eval --model MODEL --examples sample:tickets", "'harbour', 'routing', 'extraction'"),
        ("compose FITTED FITTED --weights 1 --out new", "2 controllers and 1 weights"),
        ("fit --model MODEL --examples FILE --out new --sites mlp", "no site 'mlp'"),
        ("fit --model MODEL --examples FILE --out new --field-locked --resume", "ordinary fit"),
        ("export FITTED --model MODEL --format merged --out new", "do not fold"),
        ("export FITTED --model MODEL --format peft --out other", "replaces nothing"),
        ("export FITTED --model OTHER --format peft --out new", "is for another model"),
        ("export FILE --model MODEL --format peft --out new", "not a controller file"),
        ("import absent.pt --out new", "no ntkmirror file"),
        ("generate --model MODEL", "either --prompt"),
        ("memory list --memory new", "no memory folder"),
        ("inspect FILE", "not a controller file"),
    ],
)
def test_bad_input_gives_one_line(
    command, message, folders, work, fitted, tmp_path, monkeypatch, capsys
):
    other = write_checkpoint(tmp_path / "other", seed=1)
    names = {"MODEL": folders["gpt2"], "OTHER": other, "FILE": work / "all.csv"}
    names["FITTED"] = fitted["out"]
    monkeypatch.chdir(tmp_path)
    assert main(["gates", *(str(names.get(word, word)) for word in command.split())]) == 1
    output = capsys.readouterr()
    assert not output.out and output.err.count("\n") == 1 and message in output.err
    assert not (tmp_path / "new").exists()


def test_a_bfloat16_checkpoint_gives_a_clean_measured_field(tmp_path):
    tensors = {name: w.astype(jax.numpy.bfloat16) for name, w in weights(SETTINGS["llama"]).items()}
    model = hf.language.load(write_checkpoint(tmp_path, "llama", tensors=tensors))
    support, calibration = (pack(model, pairs)[0] for pairs in (SUPPORT, CALIBRATION))
    probe = hf.control.Probe(calibration, LogitObservable("target"))
    step = hf.control.WeightStep(hf.language.completion_loss, support, etas=[])
    field = hf.control.step_field(model, probe, step)
    assert field.exact.dtype == np.float32 and 0 < field.gap < 0.05


@pytest.fixture(scope="module")
def foldable_flags(work, model_flags):
    flags = ["--examples", work / "all.csv", "--sites", "foldable", "--box", 0.5, "--steps", 8]
    return [*model_flags, *flags, "--learning-rate", 0.03, "--validation-size", 4, "--held-out", 4]


@pytest.fixture(scope="module")
def foldable(work, foldable_flags):
    return gates("fit", *foldable_flags, "--out", work / "foldable")


@pytest.mark.parametrize("stage, count", [("Training", 3), ("Evaluating", 0)])
def test_an_interrupted_fit_needs_resume_and_then_gives_the_same_file(
    stage, count, foldable, foldable_flags, tmp_path, monkeypatch, capsys
):
    def interrupt(self, label, done, total):
        if label.startswith(stage) and done == count:
            raise KeyboardInterrupt

    command = ["gates", "fit", *map(str, foldable_flags), "--out", str(tmp_path / "gates")]
    with monkeypatch.context() as patch:
        patch.setattr("hierflow.cli.gates.console.Console.__call__", interrupt)
        patch.setattr("hierflow.cli.errors._leave_at_once", lambda status: None)
        assert main(command) == 130
    assert main(command) == 1 and main([*command, "--resume", "--seed", "1"]) == 1
    said = capsys.readouterr().err
    assert ("holds an interrupted fit" in said or "exists" in said) and "in the seed" in said
    result = gates(*command[1:], "--resume")
    assert (result["losses"], result["held_out"]) == (foldable["losses"], foldable["held_out"])
    resumed, whole = (hf.Controller.load(path) for path in (tmp_path / "gates", foldable["out"]))
    np.testing.assert_array_equal(resumed.values, whole.values)
    assert [file.name for file in tmp_path.iterdir()] == ["gates"]


def test_a_second_fit_to_one_path_is_refused_while_the_first_runs(
    foldable_flags, tmp_path, monkeypatch, capsys
):
    command, statuses = ["gates", "fit", *map(str, foldable_flags), "--out", f"{tmp_path}/g"], []

    def start_another(self, label, done, total):
        if label.startswith("Training") and done == 1:
            statuses.append(main([*command, "--overwrite"]))

    monkeypatch.setattr("hierflow.cli.gates.console.Console.__call__", start_another)
    assert (main(command), statuses) == (0, [1])
    assert "Another command is writing" in capsys.readouterr().err


def test_an_exported_folder_scores_as_the_controller_does(foldable, folders, work, tmp_path):
    flags = ["--model", folders["gpt2"], "--format", "merged", "--out", tmp_path / "merged"]
    assert gates("export", foldable["out"], *flags)["gates"] == 64
    flags = ["--examples", work / "all.csv", "--dtype", "float64", "--batch-tokens", 24]
    flags.append("--end-token")
    gated = gates("eval", "--model", folders["gpt2"], "--controller", foldable["out"], *flags)
    merged = gates("eval", "--model", tmp_path / "merged", *flags)
    assert merged["loss"] == pytest.approx(gated["loss"], abs=1e-6) and gated["loss_change"] < -0.01


def test_a_memory_is_filled_used_and_emptied(foldable, folders, work, tmp_path):
    memory, model = ["--memory", tmp_path / "m"], ["--model", folders["gpt2"], "--dtype", "float64"]
    flags = ["--controller", foldable["out"], "--examples", work / "all.csv"]
    gates("memory", "add", "yes", *memory, *model, *flags)
    assert [entry["name"] for entry in gates("memory", "list", *memory)["entries"]] == ["yes"]
    (tmp_path / "prompts.csv").write_text("Prompt\n07?\nthe tide turns\n")
    flags = ["--prompts", tmp_path / "prompts.csv", "--max-tokens", 2]
    texts = gates("generate", *memory, *model, *flags)["generations"]
    assert [(t["prompt"], t["controller"]) for t in texts] == [
        ("07?", "yes"),
        ("the tide turns", None),
    ]
    gates("memory", "remove", "yes", *memory)
    assert gates("memory", "list", *memory)["entries"] == []
