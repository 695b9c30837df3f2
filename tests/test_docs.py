"""Runs each page's `python` blocks in order. A block fenced as `py` is only checked for syntax."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "py(?:thon)?")], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "py"):
        compile(block, page.name, "exec")
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


def test_every_test_that_the_manual_cites_exists():
    text = "\n".join(page.read_text() for page in PAGES)
    cited = re.findall(r"([\w/]+\.py)::(test_\w+)", text)
    assert len(cited) > 20
    for path, name in cited:
        assert f"def {name}(" in (ROOT / "tests" / path.removeprefix("tests/")).read_text(), name


def test_recipes_use_public_names_only():
    import hierflow as hf

    for recipe in (ROOT / "recipes").glob("*.py"):
        source = recipe.read_text()
        assert not re.search(r"^\s*(from hierflow|import hierflow\.|from \.)", source, re.MULTILINE)
        for first, second in re.findall(r"\bhf\.(\w+)(?:\.(\w+))?", source):
            assert first in hf.__all__, f"{recipe.name}: {first}"
            exported = getattr(getattr(hf, first), "__all__", None)
            assert not (exported and second) or second in exported, f"{recipe.name}: {second}"
