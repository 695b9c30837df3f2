"""Can gates on a language model imitate a weight step, and does it matter for a fit?

One tangent gives the residual at every number of gates, for each family of sites and optimizer.
Those gates are then fitted to the task, and their held-out loss is set against their residual.
"""

import dataclasses
import functools
import math

import jax

import hierflow as hf

HELD_OUT, SCORED, SECANT_EXAMPLES, BOX, LOCKED_ETA = 128, 20, 3, 2.0, 1e-4


class Options(hf.runner.Options):
    model: str = "distilbert/distilgpt2"
    """A hub name, a folder, or `toy` for a small untrained model that needs no download."""
    tasks: tuple[str, ...] = ("routing",)
    """Built-in tasks: routing, harbour or extraction."""
    examples: str | None = None
    """A file of examples, in place of those."""
    chat: bool = False
    """Put each prompt through the model's chat template."""
    batches: int = 1
    """Random splits of each task into support and held-out examples."""
    batch_tokens: int = 64
    """Tokens in a row."""
    support_rows: int = 6
    """About this many rows of examples make the support, for the weight step and for the fits."""
    families: tuple[str, ...] = ("residual", "foldable", "feed_forward.down.input")
    """The families of sites to compare."""
    budgets: tuple[int, ...] = (128, 1024)
    """The gate counts that are fitted. The largest sets how many numbers are observed."""
    optimizers: tuple[str, ...] = ("adam", "muon")
    """Weight optimizers to compare with SGD: adam, muon, or module:function of a learning rate."""
    warm_up: int = 6
    """Rows whose gradients their state sees before the step."""
    fit_steps: int = 18
    """Adam steps of each fit."""
    learning_rate: float = 0.1
    """Their rate."""
    gates: int = 64
    """Gates on the first family for a full verdict, and for a field-locked fit."""
    observables: tuple[str, ...] = ()
    """Further observables for that verdict, beside top-k: target or full."""
    locked_steps: int = 3
    """Steps of the field-locked fit."""
    top_k: int = 16
    """Other tokens that the top-k observable keeps beside the target."""
    eta: float = 1e-5
    """The size of the weight step."""
    ridge: float = 1e-6
    """The absolute ridge of the projection."""
    epsilon: float = 0.1
    """The largest residual that counts as dual."""

    def __post_init__(self) -> None:
        if not (self.tasks and self.families and self.budgets) or min(self.budgets) < 1:
            raise ValueError("Give one or more --tasks, --families and positive --budgets.")


OPTION_RANGES = {"batches": (1, 100), "support_rows": (1, 10**4), "fit_steps": (1, 10**5)}
OPTION_RANGES |= {"locked_steps": (1, 1000)}
QUICK = {"model": "toy", "tasks": ("harbour",), "budgets": (8, 48), "gates": 8, "top_k": 8}
QUICK |= {"support_rows": 3, "warm_up": 2, "fit_steps": 6, "locked_steps": 2}
DTYPE = "float32"


def is_block_matrix(path: str) -> bool:
    """The weights on which Muon acts."""
    return ".blocks." in path and path.endswith(".weight") and "norm" not in path


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.MEASUREMENT
    language, thresholds = hf.language, hf.control.Thresholds(epsilon=options.epsilon)
    # The fits see the very tokens of the weight step, which has no end token.
    packing = language.Packing(options.batch_tokens, chat=options.chat, end_token=False)
    logits = language.LogitObservable(top_k=options.top_k)
    training = language.Training(options.fit_steps, options.learning_rate)
    others = {
        name: hf.runner.load_optimizer(name)[1](1.0) if ":" in name else name
        for name in options.optimizers
    }
    wanted = language.Budget(options.families, max(options.budgets), others)
    tasks = {name: language.sample_examples(name) for name in options.tasks}
    if options.examples:
        tasks = {options.examples: language.read_examples(options.examples)}
    if options.model == "toy":
        model = language.toy_model(study.key, dtype=study.dtype)
        study.note("The toy model is untrained, so this says nothing about real language models.")
    else:
        model = language.load(options.model, dtype=study.dtype)
    sites = model.sites(options.families)
    kinds = dict.fromkeys(name.replace("-", "_") for name in ("top_k", *options.observables))

    def split(task: str, batch: int) -> tuple[list, list]:
        aside = min(max(len(set(tasks[task])) // 2, 1), HELD_OUT)
        key = jax.random.fold_in(study.key, batch)
        rest, held_out = language.split_examples(tasks[task], aside, key=key)
        per_row = len(held_out) / len(packing.pack(model, held_out)[0])
        return rest[: math.ceil(options.support_rows * per_row)], held_out

    def measure(train: list, held_out: list) -> hf.control.GateBudget:
        step: dict = {"eta": options.eta, "blocks": {"matrices": is_block_matrix}}
        support = language.Support(train, size=None, warm_up=options.warm_up, **step)
        sets = support, language.Calibration(held_out, logits)
        return language.gate_budget(model, *sets, wanted, packing=packing, thresholds=thresholds)

    def fit(
        train: list, held_out: list, budget: hf.control.GateBudget, family: str, k: int
    ) -> dict:
        chosen = budget.controller(family, min(k, budget.ranked[family].size))
        # With the same sites on offer, all fits of one size share their compiled programs.
        start = hf.Controller(chosen.sites, chosen.channels, box=BOX, widths=sites)
        plain: dict = {"packing": packing, "validation": None, "retention": None}
        gates = language.fit_controller(model, train, start, training, **plain).controller
        scores = language.evaluate(model, held_out[:SCORED], gates, answers=None, **vars(packing))
        row = {"gates": gates.size, "residual": budget.residuals[family][gates.size]}
        row |= {"fitted_residual": budget.fitted[family][gates.size]}
        row |= {"loss": scores.loss, "base_loss": scores.base_loss}
        if k == max(options.budgets):
            seen = logits.prepare(model, packing.pack(model, held_out[:SECANT_EXAMPLES])[0])
            ray = hf.control.secant(model.with_sites(sites), logits, seen, gates, fractions=[1.0])
            row |= {"secant_error": float(ray.errors[0]), "secant_cosine": float(ray.cosines[0])}
        return row

    def verdicts(train: list, held_out: list) -> dict:
        gates = language.Gates(options.families[0], options.gates)
        common: dict = {"gates": gates, "packing": packing, "thresholds": thresholds}
        common["solver"] = hf.control.AutoSolver(options.ridge)
        support, rows = language.Support(train, size=None, eta=options.eta, etas=[]), []
        controls = language.Controls(random_gates=1, secant_steps=0, budget=None)
        for kind in kinds:
            seen = language.Calibration(held_out, language.LogitObservable(kind, options.top_k))
            found = language.diagnose_step(model, support, seen, controls=controls, **common)
            rows.append({"observable": kind} | found.diagnosis.summary())
        sets = dataclasses.replace(support, eta=LOCKED_ETA), language.Calibration(held_out, logits)
        following = hf.control.Following(options.locked_steps)
        locked = language.follow_field(model, *sets, following=following, **common).locked
        assert locked is not None and locked.weight_gap is not None
        steps = zip(locked.ledger["range_residual"].tolist(), locked.weight_gap.tolist())
        return {"verdicts": rows, "locked": [{"residual": r, "weight_gap": g} for r, g in steps]}

    on_first_split = functools.partial(verdicts, *split(next(iter(tasks)), 0))
    first = study.stage("verdicts and field-locked fit", on_first_split)
    budgets: dict[str, list] = {task: [] for task in tasks}
    fits = []
    splits = [(task, batch) for batch in range(options.batches) for task in tasks]
    for task, batch in study.progress(splits, "Splits"):
        sets, name = split(task, batch), f"{task} split {batch}"
        budget = study.stage(f"held-out budget of {name}", functools.partial(measure, *sets))
        budgets[task].append(budget)
        for k in sorted(set(options.budgets)):
            for family in budget.ranked:
                fitting = functools.partial(fit, *sets, budget, family, k)
                row = study.stage(f"{k} gates fitted in {family}, {name}", fitting)
                fits.append({"task": task, "batch": batch, "family": family, "budget": k} | row)
    report(options, study, budgets, fits, first)


def report(
    options: Options, study: hf.runner.Study, budgets: dict, fits: list, first: dict
) -> None:
    family, largest = options.families[0], max(options.budgets)
    parts = {"sgd": "matrices"} | {name: f"{name}: matrices" for name in options.optimizers}
    steps = [
        {"task": task, "batch": batch, "family": sites, "optimizer": name, "D": budget.dimension}
        | {"gates": k, "residual": budget.others.get(name, budget.residuals)[sites][k]}
        | {"matrices": budget.others[part][sites][k], "chance": budget.chance[sites][k]}
        for task, repeats in budgets.items()
        for batch, budget in enumerate(repeats)
        for sites, ranked in budget.ranked.items()
        for name, part in parts.items()
        for k in sorted({min(k, ranked.size) for k in options.budgets})
    ]

    def mean(rows: list, column: str, **where: object) -> str:
        chosen = [row[column] for row in rows if where.items() <= row.items()]
        return f"{hf.Estimate.of(chosen):.2f}"

    for task, repeats in budgets.items():
        k = min(largest, *(budget.ranked[family].size for budget in repeats))
        at = functools.partial(mean, steps, task=task, family=family, gates=k)
        fitted = functools.partial(mean, fits, task=task, family=family, budget=largest)
        each = ", ".join(f"{at('residual', optimizer=name)} for {name}" for name in parts)
        study.answer(
            f"On {task}, {k:,} gates on the sites {family!r} miss this much of a weight step, on "
            f"examples that they were not fitted on: {each}. Trained on the loss instead, they "
            f"take the held-out loss from {fitted('base_loss')} to {fitted('loss')}."
        )
    study.answer(f"This is {options.model}, over {options.batches} split(s) of each task.")
    pairs = functools.partial(hf.control.concordance, fits, "residual", "loss")
    by_size, by_sites = (pairs(("task", "batch", same)) for same in ("family", "budget"))
    size = (11, 3.7 * len(budgets))
    figure, axes = hf.plot.subplots(len(budgets), 3, squeeze=False, figsize=size)
    fields = {"sgd": None} | {name: name for name in options.optimizers}
    for (task, repeats), row in zip(budgets.items(), axes):
        hf.plot.gate_budget(*repeats, title=f"{task}: SGD, by sites", ax=row[0])
        title = f"{task}: {family} sites, by optimizer"
        hf.plot.gate_budget(*repeats, family=family, fields=fields, title=title, ax=row[1])
        hf.plot.residual_and_loss([own for own in fits if own["task"] == task], ax=row[2])
    caption = "Means and ranges over splits. On the right, a line joins the budgets of one split."
    study.figure("budget", figure, caption)
    study.table("fits", fits, "Each fit, beside its gates' residual.")
    study.table("steps", steps, "By optimizer; `matrices` is the blocks' matrices' part.")
    study.table("locked", first["locked"], "Each field-locked step.")
    study.table("diagnoses", first["verdicts"], report=False)
    study.summary(fits=fits, by_size=by_size, by_sites=by_sites)
