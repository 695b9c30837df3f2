"""`hierflow gates diagnose`."""

from ... import control, language, runner
from . import options as flags
from .console import Console
from .report import write_report
from .shared import Outcome, duality_arguments, given, precision, read, with_gates


def run_diagnose(options: flags.Diagnose, console: Console) -> Outcome:
    """Run the duality test and write its run folder."""
    if options.no_budget and options.families:
        raise ValueError("Give --families or --no-budget, not both.")
    budget = None if options.no_budget else language.Budget(**given(options, ("families",)))
    controls = language.Controls(options.random_gates, options.secant_steps, budget)
    thresholds = control.Thresholds(epsilon=options.epsilon)
    examples = read(options.support, options)
    with runner.open_study(
        options.out,
        "gates diagnose",
        description=f"Can log-gates on {options.model} imitate one weight step?",
        options={k: v for k, v in vars(options).items() if k not in ("json", "out", "overwrite")},
        seed=options.seed,
        dtype=precision(options),
        platform=options.platform,
        overwrite=options.overwrite,
    ) as study:
        arguments = duality_arguments(options, examples, size=options.support_size, mesh=study.mesh)
        model, gates = with_gates(options)
        arguments |= {"gates": gates, "controls": controls, "thresholds": thresholds}
        report = language.diagnose_step(model, **arguments, key=study.key, progress=console)
        result, answer = write_report(study, report, options, console.notes)
    return {**result, "out": options.out}, f"{answer}\n\nReport: {options.out / 'report.html'}"
