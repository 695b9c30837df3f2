"""Runs each page's Python blocks in order, and checks what the manual cites."""

import re
from pathlib import Path

import pytest

import hierflow as hf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)


def case(page):
    downloads = page.read_text().startswith("<!-- download -->")
    return pytest.param(page, downloads, id=page.name, marks=[pytest.mark.download] * downloads)


@pytest.mark.parametrize("page, downloads", [case(page) for page in PAGES if blocks(page)])
def test_examples_run(page, downloads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if downloads:
        try:
            hf.language.load("distilbert/distilgpt2")
        except OSError as error:
            pytest.skip(str(error))
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


def test_no_python_block_escapes_the_tests():
    assert not [page.name for page in PAGES if blocks(page, "(?:py|python3|pycon)")]


def test_every_recipe_has_a_gallery_page_with_a_picture():
    for recipe in (ROOT / "recipes").glob("[!_]*.py"):
        name = recipe.stem.replace("_", "-")
        assert f"../images/{name}.png" in (ROOT / f"docs/gallery/{name}.md").read_text()
        assert (ROOT / f"docs/images/{name}.png").stat().st_size < 60_000


def test_every_test_that_the_manual_cites_exists():
    text = "\n".join(page.read_text() for page in PAGES)
    cited = re.findall(r"([\w/]+\.py)::(test_\w+)", text)
    assert len(cited) > 20
    for path, name in cited:
        assert f"def {name}(" in (ROOT / "tests" / path.removeprefix("tests/")).read_text(), name


def test_recipes_use_public_names_only():
    for recipe in (ROOT / "recipes").glob("*.py"):
        source = recipe.read_text()
        assert not re.search(r"^\s*(from hierflow|import hierflow\.|from \.)", source, re.MULTILINE)
        for first, second in re.findall(r"\bhf\.(\w+)(?:\.(\w+))?", source):
            assert first in hf.__all__, f"{recipe.name}: {first}"
            exported = getattr(getattr(hf, first), "__all__", None)
            assert not (exported and second) or second in exported, f"{recipe.name}: {second}"
