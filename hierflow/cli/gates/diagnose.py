"""`hierflow gates diagnose`."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from ... import control, language, runner
from ...control.duality.solvers import Solver
from .console import Console
from .options import Experiment, File, Outcome, flags_of

_SOLVERS = {
    "auto": control.AutoSolver,
    "direct": control.DirectSolver,
    "primal": control.PrimalCG,
    "dual": control.DualCG,
}
_Support: Any = flags_of(language.Support, support_size="size")
_Step: Any = flags_of(control.WeightStep, "field", "blocks")
_Probe: Any = flags_of(control.Probe, "metric")
_Solve: Any = flags_of(Solver, "max_steps")
_Goal: Any = flags_of(control.Thresholds, "epsilon")
_Controls: Any = flags_of(language.Controls, "random_gates", "secant_steps")
_Budget: Any = flags_of(language.Budget, "families")


class Diagnose(_Budget, _Controls, _Goal, _Solve, _Probe, _Step, _Support, Experiment):
    support: File
    """The examples that the weight step learns from, or `sample` for the built-in set."""
    out: Path = Path("runs/diagnose")
    """The run folder."""
    overwrite: bool = False
    """Replace the run at --out."""
    method: Literal["auto", "direct", "primal", "dual"] = "auto"
    """The route of the projection."""
    no_budget: bool = False
    """Leave out the gate budget, which costs one backward pass for each observed number."""

    def run(self, console: Console) -> Outcome:
        from .report import write_report  # The other commands do not need Matplotlib.

        self.refuse_both("families", "no_budget")
        budget = None if self.no_budget else language.Budget(**self.given(language.Budget))
        options: dict[str, Any] = {
            "controls": language.Controls(**self.given(language.Controls), budget=budget),
            "thresholds": control.Thresholds(**self.given(control.Thresholds)),
        }
        examples, settings = self.read(self.support), self._settings()
        with runner.open_study(
            self.out,
            "gates diagnose",
            description=f"Can log-gates on {self.model} imitate one weight step?",
            options=settings,
            seed=self.seed,
            dtype=self.precision,
            platform=self.platform,
            overwrite=self.overwrite,
        ) as study:
            options |= self.duality(examples, study.mesh)
            options["solver"] = _SOLVERS[self.method](**self.given(Solver))
            model, options["gates"] = self.start
            report = language.diagnose_step(model, **options, key=study.key, progress=console)
            result, answer = write_report(study, report, settings, console.notes)
        return {**result, "out": self.out}, f"{answer}\n\nReport: {self.out / 'report.html'}"

    def _settings(self) -> dict[str, Any]:
        """What the run folder records: each flag, or the library's default in its place."""
        usual = {field.name: field.metadata.get("usual") for field in dataclasses.fields(self)}
        settings = {name: usual[name] if v is None else v for name, v in vars(self).items()}
        return {name: v for name, v in settings.items() if name not in ("json", "out", "overwrite")}
