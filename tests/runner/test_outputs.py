import csv
import html.parser
import io
import json
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import hierflow as hf
from hierflow import Estimate
from hierflow._core.display import progress
from hierflow.plot import literal, subplots
from hierflow.runner import load_run, open_study
from hierflow.runner.store.tables import readable

AWKWARD = ["=1+1", " =1", "+a", "-b", "@c", "'quoted", "007", 'a,"b"\nc', "<b>é</b>", "x" * 200_000]
MARKUP = '</p><script src="x">"&'


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    with open_study(out, MARKUP, description=MARKUP, options={MARKUP: MARKUP}) as study:
        study.heading(f"Section {MARKUP}")
        study.text(MARKUP)
        study.table("text", [{"=name": text, MARKUP: MARKUP} for text in AWKWARD], caption=MARKUP)
        numbers = [
            {"x": -1 / 3, "n": np.int64(7), "ok": jnp.asarray(True)},
            {"x": np.nan, "n": "never"},
        ]
        study.table("numbers", numbers, evidence={"x": hf.Evidence.EXACT})
        study.table("long", ({"seed": seed} for seed in range(500)))
        study.table("hidden", [{"only in the file": [1.5, 2]}], report=False)
        study.table("empty", [])
        figure, axes = subplots()
        for label in (literal("_a$b$"), r"$\unknown{$", "$E_2$"):
            axes.plot([0, 1], label=label)
        legend = axes.legend()
        study.figure("curves", figure, caption=MARKUP, evidence=hf.Evidence.MEASUREMENT)
        study.summary(labels=[text.get_parse_math() for text in legend.get_texts()])
        study.summary(odd={"values": np.array([np.nan, np.inf, -np.inf, 0.1])}, absent=None)
        study.arrays(file=np.arange(3), allow_pickle=["a"], half=jnp.ones(1, jnp.bfloat16))
        study.save_file("extra.txt", lambda path: path.write_text("more"))
        study.answer(f"The answer {MARKUP}")
    return load_run(out)


def test_the_folder_has_its_files_and_no_others(run):
    names = {"config.json", "summary.json", "arrays.npz", "report.html", "extra.txt"}
    names |= {"curves.png", "curves.pdf", *(f"{table}.csv" for table in run.tables)}
    assert {path.name for path in run.path.iterdir()} == names
    assert (run.path / "curves.pdf").read_bytes().startswith(b"%PDF")
    assert run.config["device"]["count"] == 4 and "jax" in run.config["versions"]
    assert {name: array.tolist() for name, array in run.arrays.items()} == {
        "file": [0, 1, 2],
        "allow_pickle": ["a"],
        "half": [1.0],
    }


def test_json_is_strict_and_loses_no_infinity(run):
    stored = json.loads((run.path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert stored["odd"]["values"] == [None, None, None, 0.1]
    np.testing.assert_equal(run.summary["odd"]["values"], [np.nan, np.inf, -np.inf, 0.1])
    assert run.summary["absent"] is None


def test_tables_keep_every_digit_and_their_text(run):
    assert [row["=name"] for row in run.tables["text"]] == AWKWARD
    expected = [{"x": -1 / 3, "n": 7, "ok": True}, {"x": np.nan, "n": "never", "ok": None}]
    np.testing.assert_equal(run.tables["numbers"], expected)
    assert len(run.tables["long"]) == 500 and run.tables["empty"] == []
    assert run.tables["hidden"] == [{"only in the file": [1.5, 2]}]
    head = (run.path / "text.csv").read_text(encoding="utf-8")[:2000]
    assert not any(row[0].lstrip()[0] in "=+-@" for row in csv.reader(io.StringIO(head)))


def test_the_report_is_self_contained_and_leads_with_the_answer(run):
    page = Page(run.path / "report.html")
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 1 and sources[0].startswith("data:image/png;base64,")
    assert page.text.index(f"The answer {MARKUP}") < page.text.index(f"Section {MARKUP}")
    assert "-0.3333" in page.text and "-0.33333" not in page.text
    assert "x: exact algebra" in page.text and "200 of 500 rows" in page.text
    assert "only in the file" not in page.text


def test_labels_stay_text_and_the_style_ends_with_the_study(run):
    import matplotlib

    assert run.summary["labels"] == [True, False, True]
    assert literal("a$b$") == r"a\$b\$"
    assert not matplotlib.rcParams["axes.grid"]


def test_numbers_are_readable():
    values = [0.000012345678, 1234.5678, 123456.7, 3e20, 2024, 123456, -np.inf, [0.5, None], False]
    shown = ["1.235e-5", "1235", "123,457", "3e20", "2024", "123,456", "-∞", "[0.5, –]", "no"]
    assert [readable(value) for value in values] == shown


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda study: study.table("../up", []), "cannot name a file"),
        (lambda study: [study.table(name, []) for name in "aA"], "already has a file A.csv"),
        (lambda study: study.save_file("report.html", print), "already has a file"),
        (lambda study: study.table("t", {"x": [1]}), "list of dicts"),
        (lambda study: study.table("t", [], evidence="sure"), "hf.Evidence"),
        (lambda study: study.figure("f", None), "Matplotlib figure"),
        (lambda study: study.summary(answer=1), "keeps the name 'answer'"),
        (lambda study: study.summary(a={"b": print}), "a.b must hold real numbers"),
        (lambda study: study.arrays(a={"b": 1}), "a must be one array"),
        (lambda study: [study.stage("s", int) for _ in range(2)], "Two stages are named 's'"),
        (lambda study: study.stage("s", lambda: study.summary(a=1)), "resumed run would lose"),
    ],
)
def test_misuse_is_named(tmp_path, call, message):
    errors = ValueError, TypeError, RuntimeError
    with pytest.raises(errors, match=message), open_study(tmp_path, "test") as study:
        call(study)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_nests_and_shows_labels_as_text(monkeypatch, terminal):
    stream = io.StringIO()
    monkeypatch.setattr(stream, "isatty", lambda: terminal)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    pairs = [(a, b) for a in progress("ab", "[/bold]\x07") for b in progress(iter([1]), "inner")]
    assert pairs == [("a", 1), ("b", 1)]
    assert r"[/bold]\x07" in stream.getvalue()
    assert ("\x1b" in stream.getvalue()) == terminal


def test_an_estimate_is_a_mean_with_its_standard_error():
    estimate = Estimate.of([1, 2, 6])
    assert estimate.columns("x") == pytest.approx({"x": 3, "x_error": (7 / 3) ** 0.5})
    assert f"{estimate:+.1f}" == "+3.0 ± 1.5" and f"{Estimate.of([2]):.1f}" == "2.0"
    np.testing.assert_allclose(Estimate.of([[0, 1], [2, 1]]), [[1, 1], [1, 0]])
    assert np.isnan(Estimate.of([])).all()


def test_stages_intervals_and_the_level_of_evidence_reach_the_report(tmp_path):
    with open_study(tmp_path, "test") as study:
        study.evidence = hf.Evidence.THEOREM
        assert study.stages("Listed", lambda n: n + 1, [1, 2]) == {1: 2, 2: 3}
        assert study.stages("Named", lambda n: n + 1, {"a": 1}) == {"a": 2}
        study.table("t", [{"x": Estimate(1, 2), "y": hf.dynamics.Interval(4, 3, 5)}], "Caption.")
        study.table("u", [], evidence=hf.Evidence.EXACT)
    assert load_run(tmp_path).tables["t"] == [dict(x=1, x_error=2, y=4, y_low=3, y_high=5)]
    text = Page(tmp_path / "report.html").text
    assert "Caption. imported theorem t.csv" in text and " exact algebra u.csv" in text
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3


def test_ranges_draws_the_mean_for_copies_of_the_first_releases_recipes():
    figure = hf.plot.ranges({"rate": {"a": ([0.1, 1], [[1, 2], [3, 4]])}}, grids=["rate"])
    assert figure.axes[0].lines[0].get_ydata().tolist() == [2, 3]
