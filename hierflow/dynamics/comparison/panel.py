"""Several tuned optimizers side by side, in sentences and in tables."""

from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from tabulate import tabulate

from ..._core.checks import check_choice
from ..._core.trees import path_name
from .resampling import Interval, telling_format
from .sweeps import Contrast, Sweep

Row = dict[str, object]


class Panel(eqx.Module):
    """Sweeps on the same seeds, by name.

    Every sentence is computed from the sweeps, uses their names for the errors, and carries their
    censoring and their statuses.
    """

    sweeps: dict[str, Sweep]

    def __check_init__(self) -> None:
        if not self.sweeps or not all(isinstance(each, Sweep) for each in self.sweeps.values()):
            raise TypeError("A panel takes a dict from names to one or more Sweeps.")

    @property
    def first(self) -> Sweep:
        """The first sweep, whose thresholds and names stand for all."""
        return next(iter(self.sweeps.values()))

    @property
    def orders(self) -> list[int]:
        """The indices of the errors that have a threshold, and so a learning time."""
        return np.flatnonzero(np.isfinite(self.first.thresholds)).tolist()

    @property
    def best(self) -> str:
        """The name that comes closest to the goal. Whether it leads clearly is for `contrast`."""

        def score(name: str) -> float:
            sweep = self.sweeps[name]
            if sweep.goal == "risk":
                return float(np.median(sweep.held_out(sweep.risks)))
            return float(sweep.held_out(sweep.scores).mean())

        return min(self.sweeps, key=score)

    @property
    def warnings(self) -> list[str]:
        """A sentence for each optimizer whose best rate is at an edge, or that had trouble."""
        return self._warnings(*self.sweeps)

    def describe(self, name: str) -> str:
        """When one optimizer gets each error below its threshold, and where it ends."""
        sweep = self._sweep(name)
        times, learned, parts = sweep.time, sweep.learned, []
        for r in self.orders:
            count = f"{learned[r]} of {sweep.seeds} runs"
            if np.isinf(times.value[r]):
                parts.append(f"{self._target(r)} in only {count}")
            else:
                censored = f" in {count}" if learned[r] < sweep.seeds else ""
                parts.append(f"{self._target(r)} at step {times.at(r):.0f}{censored}")
        learning = f" {self._verb} {', '.join(parts)}, and" if parts else ""
        text = f"{name}{learning} ends at {sweep.risk_name} {self._risk_text(sweep.risk)}."
        if sweep.diverged.any():
            text += f" {sweep.diverged.sum()} of its runs diverged."
        return " ".join([text, *self._warnings(name)])

    def contrast(self, name: str, baseline: str) -> str:
        """One optimizer against another, in each learning time and in the final risk."""
        found, parts = self._against(name, baseline), []
        ours, theirs = self.sweeps[name], self.sweeps[baseline]
        for r in self.orders:
            if found.verdicts[r] == "no verdict":
                reason = f"{ours.learned[r]} and {theirs.learned[r]} of {ours.seeds} runs learn it"
            else:
                reason = f"{found.delay.at(r):+.0f} steps"
            parts.append(f"{self._target(r)} {found.verdicts[r]} ({reason})")
        if found.status:
            reason = _risk_gap(found)
        elif found.status.name == "diverged":
            reason = f"{ours.diverged.sum()} and {theirs.diverged.sum()} runs diverged"
        else:
            reason = " ".join(self._warnings(name, baseline)).rstrip(".")
        parts.append(f"{ours.risk_name} {found.risk_verdict} ({reason})")
        return f"{name} against {baseline}: {'; '.join(parts)}."

    def changes(self, name: str, baseline: str) -> str:
        """The short answer: whether one optimizer learns at other times than another.

        Without thresholds, it says whether the optimizer ends at another risk.
        """
        found = self._against(name, baseline)
        if not found.status:
            reasons = self._warnings(name, baseline) or [f"The status is {found.status.message}."]
            return " ".join([f"No verdict on {name} against {baseline}.", *reasons])
        return self._finding(name, baseline, found)

    def times(self) -> list[Row]:
        """A row for each optimizer and each error that has a threshold."""
        return [
            {"optimizer": name, **self._sector_column(r), **sweep.time.at(r).columns("step")}
            | {"learned": sweep.learned[r], "diverged": sweep.diverged.sum(), "runs": sweep.seeds}
            for name, sweep in self.sweeps.items()
            for r in self.orders
        ]

    def differences(self, pairs: Iterable[tuple[str, str]]) -> list[Row]:
        """A row for each learning time, and each pair of a name and its baseline."""
        rows: list[Row] = []
        for name, baseline in pairs:
            found = self._against(name, baseline)
            for r in self.orders:
                row = {"optimizer": name, "against": baseline, **self._sector_column(r)}
                delay = dict(zip(("mean", "low", "high"), found.delay.at(r)))
                rows.append(row | delay | {"verdict": found.verdicts[r]})
        return rows

    def risks(self, pairs: Iterable[tuple[str, str]]) -> list[Row]:
        """A row on the final risks for each pair of a name and its baseline."""
        rows: list[Row] = []
        for name, baseline in pairs:
            found = self._against(name, baseline)
            assert found.risk_difference is not None
            rows.append(
                {"optimizer": name, "against": baseline}
                | found.risk_ratio.columns("ratio")
                | found.risk_difference.columns("difference")
                | {"verdict": found.risk_verdict}
            )
        return rows

    def table(self) -> list[Row]:
        """A row for each optimizer, with its settings, results, seconds and number of trials.

        `pandas.DataFrame(panel.table())` shows it.
        """
        has_units = any(sweep.per_row for sweep in self.sweeps.values())
        return [
            _row(
                {"optimizer": name},
                sweep.settings,
                {"rate_unit": "per row" if sweep.per_row else "as given"} if has_units else {},
                *(interval.columns(title) for title, interval in _results(sweep)),
                {"steps": sweep.record_steps[-1], "step_seconds": sweep.step_seconds},
                {"tried": len(sweep.tried), "status": sweep.objection.name},
            )
            for name, sweep in self.sweeps.items()
        ]

    def latex(self) -> str:
        """`table` for a paper, with booktabs and a caption that says what the intervals cover."""
        rows = []
        for name, sweep in self.sweeps.items():
            settings = {key: _setting_text(value) for key, value in sweep.settings.items()}
            if sweep.per_row:
                settings[next(iter({"learning_rate"} & set(settings) or settings))] += " per row"
            results = ({title: format(interval)} for title, interval in _results(sweep))
            cost = {"steps": sweep.record_steps[-1], "ms / step": f"{1e3 * sweep.step_seconds:.3g}"}
            cost["tried"] = len(sweep.tried)
            status = {"status": sweep.objection.name} if self.warnings else {}
            rows.append(_row({"optimizer": name}, settings, *results, cost, status))
        text = [{key.replace("_", " "): value for key, value in row.items()} for row in rows]
        body = tabulate(text, "keys", "latex_booktabs", disable_numparse=True, missingval="--")
        # After a line break, LaTeX would take a name's opening bracket for an argument.
        body = body.replace("\n [", "\n {}[")
        is_validated = all(sweep.validation_risks is not None for sweep in self.sweeps.values())
        caption = (
            f"Medians over {self.first.seeds} paired seeds. Brackets are 95\\% bootstrap "
            "intervals, each on its own. They cover the seeds and the choice among the settings "
            "that ran on all seeds, but not the choice of task or of a fixed test set. Each seed "
            "is read at the settings that are best on the other seeds"
            + ("' validation examples." if is_validated else ".")
        )
        return f"\\begin{{table}}\n\\centering\n{body}\n\\caption{{{caption}}}\n\\end{{table}}"

    def tuning(self) -> list[Row]:
        """A row for each optimizer, with its rate and its final risk."""
        return [
            _row(
                {"optimizer": name},
                _rate_columns(sweep, sweep.best),
                {"at edge": sweep.at_edge, "tried": len(sweep.tried)},
                sweep.risk.columns(sweep.risk_name),
            )
            for name, sweep in self.sweeps.items()
        ]

    def runs(self) -> list[Row]:
        """A row for each seed of each optimizer, at the rate that is best on the other seeds."""
        rows: list[Row] = []
        for name, sweep in self.sweeps.items():
            for seed, index in enumerate(sweep.held_out(np.indices(sweep.scores.shape)[0])):
                times, risk = sweep.times[index, seed], sweep.risks[index, seed]
                which = {"optimizer": name, "seed": seed}, _rate_columns(sweep, index)
                learned = {self._target(r): times[r] for r in self.orders}
                end = {"diverged": np.isinf(risk)}, {sweep.risk_name: risk}
                rows.append(_row(*which, learned, *end))
        return rows

    def _sweep(self, name: str) -> Sweep:
        check_choice("The optimizer", name, self.sweeps)
        return self.sweeps[name]

    def _against(self, name: str, baseline: str) -> Contrast:
        return self._sweep(name).against(self._sweep(baseline))

    def _warnings(self, *names: str) -> list[str]:
        sentences = []
        for name in names:
            sweep = self.sweeps[name]
            if sweep.at_edge:
                setting = " and ".join(sweep.edges or ()) if sweep.named else "rate"
                sentences.append(f"The best {setting} of {name} lies at the edge of those tried.")
            status = sweep.trouble.then(sweep.objection)
            if status.name not in ("ok", "diverged", "at_edge"):
                sentences.append(f"The status of {name} is {status.message}.")
        return sentences

    def _finding(self, name: str, baseline: str, found: Contrast) -> str:
        if not self.orders:
            risk, gap = self.first.risk_name, _risk_gap(found)
            if found.risk_verdict == "unresolved":
                return f"These runs do not tell {name} from {baseline} in the final {risk} ({gap})."
            return f"Yes: {name} ends at a {found.risk_verdict} {risk} than {baseline} ({gap})."
        moved = []
        for verdict in ("earlier", "later"):
            if orders := [r for r in self.orders if found.verdicts[r] == verdict]:
                moved.append(f"{self._targets(orders)} {verdict}")
        if moved:
            return f"Yes: {name} {self._verb} {', and '.join(moved)} than tuned {baseline}."
        noun = "order" if self._of_orders else "threshold"
        if "unresolved" in found.verdicts:
            subject = f"{noun} that {name} {self._verb}"
            return f"These runs show no {subject} earlier or later than {baseline}."
        return f"No verdict: most runs of {name} or of {baseline} fall short at every {noun}."

    def _risk_text(self, risk: Interval) -> str:
        """With enough digits to tell the risk from its ends, and from the other optimizers'."""
        others = [np.median(sweep.held_out(sweep.risks)) for sweep in self.sweeps.values()]
        return format(risk, telling_format([*risk, *others]))

    # An optimizer "learns order 2" of a Hermite expansion, but "reaches test_loss 0.1".

    @property
    def _of_orders(self) -> bool:
        return self.first.names is None

    @property
    def _verb(self) -> str:
        return "learns" if self._of_orders else "reaches"

    def _target(self, r: int) -> str:
        label = self.first.labels[r]
        return label if self._of_orders else f"{label} {self.first.thresholds[r]:g}"

    def _targets(self, orders: list[int]) -> str:
        """Such as "order 2", "orders 2, 3 and 4" or "train_loss 0.1 and test_loss 0.2"."""
        if len(orders) == 1:
            return self._target(orders[0])
        *most, last = [str(r) if self._of_orders else self._target(r) for r in orders]
        return f"{'orders ' if self._of_orders else ''}{', '.join(most)} and {last}"

    def _sector_column(self, r: int) -> Row:
        return {"order": r} if self._of_orders else {"error": self.first.labels[r]}


def _risk_gap(found: Contrast) -> str:
    """The ratio of two risks, with enough digits to tell it from one; or else their difference."""
    ratio = found.risk_ratio
    if 0 < ratio.value < np.inf:
        return f"{ratio:{telling_format(np.append(ratio, 1))}} times"
    return f"a difference of {found.risk_difference}"


def _results(sweep: Sweep) -> list[tuple[str, Interval]]:
    reported = jax.tree.leaves_with_path(sweep.reported, lambda x: isinstance(x, Interval))
    return [(sweep.risk_name, sweep.risk), *((path_name(path), each) for path, each in reported)]


def _setting_text(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _rate_columns(sweep: Sweep, index: int) -> Row:
    if sweep.rates.ndim > 1:
        return sweep.settings_at(index)
    return {"rate": sweep.rates[index]} | ({"rate unit": "per row"} if sweep.per_row else {})


def _row(*parts: Mapping[str, Any]) -> Row:
    """Plain values by column. A user's name never replaces a column that is already there."""
    row: Row = {}
    for name, value in (pair for part in parts for pair in part.items()):
        while name in row:
            name += "'"
        row[name] = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return row
