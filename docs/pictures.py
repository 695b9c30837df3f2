"""Draw the manual's pictures again: `python docs/pictures.py [NAME ...] [--runs DIR]`.

Each recipe runs with its defaults in `DIR/NAME`, unless a finished run is already there.
All of them together take about half an hour on two cores.
"""

import argparse
import contextlib
import re
import subprocess
import sys
from pathlib import Path

from PIL import Image

DOCS = Path(__file__).resolve().parent
WIDTH, COLOURS = 1100, 48  # These keep a picture under 60 kB.

FIGURES = {
    "bbp": "transition",
    "benchmark": "curves",
    "dmft": "curves",
    "duality": "budget",
    "edge-of-stability": "margins",
    "escape-times": "escape",
    "frozen-features": "scaling",
    "hessian-trajectory": "trajectory",
    "hierarchy": "controls",
    "hierarchy-duality": "sectors",
    "language-duality": "budget",
    "muon-panel": "crossings",
    "published": "checks",
    "rate-transfer": "transfer",
    "real-data": "ladder",
    "sample-threshold": "thresholds",
    "scaling": "scaling",
    "scaling-laws": "budgets-64",
    "sector-times": "sectors",
    "tune-muon": "rules",
}
PAGES = {
    "networks": "tutorials/networks.md",
    "twin": "tutorials/real-data.md",
    "optimizer": "tutorials/optimizer.md",
}
"""The pages whose example leaves a `figure`."""


def draw(name: str, runs: Path) -> Path:
    """The full-size picture of a recipe or of a page."""
    folder = runs / name
    if name in PAGES:
        blocks = re.findall(r"```python\n(.*?)```", (DOCS / PAGES[name]).read_text(), re.DOTALL)
        folder.mkdir(parents=True, exist_ok=True)
        names = {"__name__": name}
        with contextlib.chdir(folder):
            exec("".join(blocks), names)
            names["figure"].savefig("figure.png")
        return folder / "figure.png"
    if not (folder / "summary.json").exists():
        command = [sys.executable, "-m", "hierflow.cli", "run", name, "--out", folder, "--resume"]
        subprocess.run(command, check=True)
    return folder / f"{FIGURES[name]}.png"


def shrink(source: Path, target: Path) -> None:
    """A narrow copy with few colours."""
    picture = Image.open(source).convert("RGB")
    picture.thumbnail((WIDTH, WIDTH), Image.Resampling.LANCZOS)
    picture.quantize(COLOURS, Image.Quantize.FASTOCTREE).save(target, optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*FIGURES, *PAGES], metavar="NAME")
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - {*FIGURES, *PAGES}):
        parser.error(f"There is no picture {unknown[0]!r}.")
    for each in arguments.names:
        shrink(draw(each, arguments.runs), DOCS / "images" / f"{each}.png")
