"""One self-contained HTML page that leads with the answer. All text is escaped here."""

import base64
import collections
from collections.abc import Mapping
from html import escape
from importlib import resources
from typing import Any

from .store.tables import Row, readable

DOTS_PER_INCH = 150
_SCREEN_DOTS_PER_INCH = 115
_MAX_ROWS = 200
_LEVELS = {
    "exact algebra": "holds up to rounding, with no sampling",
    "imported theorem": "proved elsewhere, under its own assumptions",
    "conjecture checked numerically": "derived without proof, and compared with simulation",
    "measurement": "computed from samples or runs, so it varies with the seed",
}


class Report:
    """The parts of a report, in the order in which they were added."""

    def __init__(self, notes: list[str]) -> None:
        self.answers: list[str] = []
        self.notes = notes
        self._body: list[str] = []
        self._numbers: collections.Counter[str] = collections.Counter()
        self._levels: set[str] = set()

    def add_text(self, tag: str, text: str) -> None:
        """A paragraph (`p`) or a heading (`h2`)."""
        self._body.append(_element(tag, text))

    def add_figure(self, name: str, png: bytes, caption: str, evidence: Any) -> None:
        """A figure, embedded in the page."""
        width = int.from_bytes(png[16:20], "big") * _SCREEN_DOTS_PER_INCH // DOTS_PER_INCH
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        image = f'<img src="{source}" width="{width}" alt="{escape(caption or name)}">'
        legend = self._caption("Figure", caption, evidence, f"{name}.pdf")
        self._body.append(f"<figure>{image}{legend}</figure>")

    def add_table(self, name: str, rows: list[Row], caption: str, evidence: Any) -> None:
        """A table. Past `_MAX_ROWS` it says that the CSV file has the rest."""
        if len(rows) > _MAX_ROWS:
            caption = f"{caption} The first {_MAX_ROWS} of {len(rows):,} rows; the file has all."
        legend = self._caption("Table", caption, evidence, f"{name}.csv")
        table = _table(rows[:_MAX_ROWS]) if rows else "<p>No rows.</p>"
        self._body.append(f"<figure>{legend}{table}</figure>")

    def page(self, config: Mapping[str, Any], seconds: float) -> bytes:
        """The whole page, for the run that `config` describes."""
        style = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
        answer = "".join(_element("p", text) for text in self.answers)
        levels = {level: text for level, text in _LEVELS.items() if level in self._levels}
        parts = [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            _element("title", f"{config['name']} | hierflow"),
            f"<style>\n{style}</style>\n<main>",
            _element("h1", config["name"]),
            _element("p", config["description"], "lead"),
            f'<section class="answer"><h2>Answer</h2>{answer}</section>' if answer else "",
            *(f'<aside class="note">{_element("p", note)}</aside>' for note in self.notes),
            *self._body,
            f"<h2>Evidence levels</h2>{_definitions(levels)}" if levels else "",
            f"<h2>This run</h2>{_definitions(_facts(config, seconds))}</main>\n</html>\n",
        ]
        return "\n".join(filter(None, parts)).encode(errors="backslashreplace")

    def _caption(self, kind: str, caption: str, evidence: Any, file: str) -> str:
        self._numbers[kind] += 1
        if isinstance(evidence, Mapping):
            labelled = [(f"{part}: ", level) for part, level in evidence.items()]
        elif isinstance(evidence, list | tuple):
            labelled = [("", level) for level in evidence]
        else:
            labelled = [] if evidence is None else [("", evidence)]
        for _, level in labelled:
            if level not in _LEVELS:
                raise ValueError(f"evidence must be one of hf.Evidence, but it is {level!r}.")
            self._levels.add(str(level))
        tags = " ".join(_element("span", f"{part}{level}", "evidence") for part, level in labelled)
        title = f"<b>{kind} {self._numbers[kind]}.</b> {escape(caption)}"
        return f"<figcaption>{title} {tags} {_element('span', file, 'file')}</figcaption>"


def _facts(config: Mapping[str, Any], seconds: float) -> dict[str, str]:
    latest = [config, *config["resumed"]][-1]
    device = latest["device"]
    hosts = f" in {device['processes']} processes" if device["processes"] > 1 else ""
    since = f" since it was resumed at {latest['started']}" if config["resumed"] else ""
    facts = {
        "Command": config["command"],
        "Options": ", ".join(f"{key} = {value!r}" for key, value in config["options"].items()),
        "Seed": str(config["seed"]),
        "Precision": config["dtype"],
        "Devices": f"{device['count']} \N{MULTIPLICATION SIGN} {device['platform']} "
        f"({device['kind']}){hosts}",
        "Time": f"started at {config['started']}; {seconds:.1f} s{since}",
        "Versions": ", ".join(f"{name} {number}" for name, number in latest["versions"].items()),
    }
    return {name: text for name, text in facts.items() if text}


def _table(rows: list[Row]) -> str:
    def is_number(cell: object) -> bool:
        return isinstance(cell, int | float) and not isinstance(cell, bool)

    styles = {c: "number" if any(is_number(row[c]) for row in rows) else "" for c in rows[0]}
    head = "".join(_element("th", column, style) for column, style in styles.items())
    lines = ("".join(_element("td", readable(row[c]), styles[c]) for c in styles) for row in rows)
    body = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead>\n{body}</table></div>'


def _definitions(entries: Mapping[str, str]) -> str:
    pairs = (_element("dt", term) + _element("dd", text) for term, text in entries.items())
    return f"<dl>{''.join(pairs)}</dl>"


def _element(tag: str, text: str, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f"<{tag}{attribute}>{escape(str(text))}</{tag}>"
