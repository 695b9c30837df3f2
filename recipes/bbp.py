"""At what sample ratio does a learned direction show as an outlier of the Hessian?

Follows the outliers of one student's Hessian on fresh samples against the ratio n/d, and checks
them on sampled Hessians. The untrained student and clipped blocks are the controls.
"""

import functools

import jax
import numpy as np

import hierflow as hf

LEVELS = {"bulk": hf.Evidence.THEOREM, "outliers": hf.Evidence.CONJECTURE}
LEVELS |= {"sampled Hessians": hf.Evidence.MEASUREMENT}
ALIGNED = 0.1  # The least teacher alignment of an escape direction or a learned one.
NEEDED_CLIP = 4.0
TRAINING_DIMENSION = 100


class Options(hf.runner.Options):
    teacher: str | None = None
    """hierarchy, module:name or file.py:name. By default that of --model, or else hierarchy."""
    k: int = 3
    """How many coordinates the teacher reads, if it is a plain function."""
    link: str = "saturating"
    """saturating, he2 or your own, for the built-in teacher and for a student trained here."""
    model: str | None = None
    """A run folder whose saved student is studied, in place of one trained here."""
    widths: tuple[int, int] = (2, 1)
    """The hidden widths of a student trained here."""
    steps: int = 40
    """Its steps of Muon on the population risk."""
    ratio: float = 32.0
    """n/d for the density, the critical ratios, and the sweeps in dimension and clip level."""
    ratios: tuple[float, ...] = (1.0, 2.0, 4.0, 8.0, 16.0)
    """Further ratios at which outliers are predicted and measured."""
    points: int = 11
    """Further predictions across the range of ratios, which smooth the branches."""
    clip: float | None = None
    """The largest absolute eigenvalue left in a block. Unbounded blocks get 4 by default."""
    clips: tuple[float, ...] = (1.0, 4.0)
    """Further clip levels."""
    dimensions: tuple[int, ...] = (50, 100, 300)
    """Dimensions of the sampled Hessians. All but the convergence check use the largest."""
    draws: int = 4
    """Sampled Hessians at each setting."""
    samples: int = 8192
    """Quadrature nodes of each prediction."""

    def __post_init__(self) -> None:
        levels = (self.ratio, *self.ratios, *self.clips, 1 if self.clip is None else self.clip)
        if min(levels) <= 0 or self.draws < 2 or not self.dimensions:
            raise ValueError("Give positive ratios and clips, a dimension, and at least two draws.")


OPTION_RANGES = {"points": (0, 1000)}
QUICK: dict = {"ratio": 16.0, "ratios": (2.0,), "points": 4, "clips": (1.0,)}
QUICK |= {"dimensions": (20, 60), "draws": 2, "samples": 256}


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = LEVELS
    student, start, teacher = build(options, study)
    ratio, dimensions = options.ratio, sorted(set(options.dimensions))
    predict = functools.partial(hf.spectra.predict, teacher=teacher, samples=options.samples)

    @functools.cache
    def theory(ratio: float, clip: float | None, whole: bool = False) -> hf.spectra.Prediction:
        settings: dict = {"clip": clip, "errors": whole, "critical_ratios": whole}
        name = f"prediction at ratio {ratio}, {settings}"
        return study.stage(name, lambda: predict(student, ratio=ratio, **settings))

    @functools.cache
    def draws(ratio: float, clip: float | None, d: int = dimensions[-1]) -> list:
        def one(index: int) -> hf.spectra.Measurement:
            shape = max(1, round(ratio * d)), d
            inputs = np.random.default_rng([study.seed, index, *shape]).normal(size=shape)
            return hf.spectra.measure(student, teacher, inputs, clip=clip)

        name = f"draws at ratio {ratio}, clip {clip}, d {d}"
        return study.stage(name, lambda: [one(index) for index in range(options.draws)])

    bounded = np.isfinite(theory(ratio, None).edges).all()
    clip = options.clip or (None if bounded else NEEDED_CLIP)
    main, ratios = theory(ratio, clip, True), sorted({ratio, *options.ratios})
    between = np.geomspace(ratios[0], ratios[-1], options.points).round(3).tolist()
    path = {r: theory(r, clip) for r in study.progress(sorted({*ratios, *between}), "Predicting")}
    path[ratio] = main
    agreement = hf.spectra.agreement
    by_ratio = {r: agreement(path[r], draws(r, clip)) for r in study.progress(ratios, "Sampling")}
    by_size = {d: agreement(main, draws(ratio, clip, d)) for d in dimensions[:-1]}
    by_size[dimensions[-1]] = by_ratio[ratio]
    for each, found in path.items():
        if not found.status:
            study.note(f"At ratio {each:g}: {found.status.message}.")

    report_outliers(study, ratio, main, by_ratio[ratio])
    if start is not None:
        untrained = functools.partial(predict, start, ratio=ratio, clip=clip, errors=False)
        learned = kinds(study.stage("prediction before training", untrained)).count("learned")
        verdict = " So an outlier above the bulk does not show learning here." if learned else ""
        study.answer(f"Before training, the same ratio gave {learned} learned directions.{verdict}")
        study.summary(learned_before_training=learned)
    report_agreement(study, by_size)
    levels = [None, *sorted({*options.clips, *([clip] if clip else [])})]
    report_clipping(study, clip, {c: (theory(ratio, c), draws(ratio, c)) for c in levels})

    caption = (
        f"Points are means over {options.draws} Hessians at d = {dimensions[-1]}. They fall short "
        "of an edge that rare blocks set."
    )
    study.figure("transition", hf.plot.branches(path, by_ratio, against="ratio"), caption)
    figure = hf.plot.spectrum({"predicted": main, "one Hessian": draws(ratio, clip)[0]})
    study.figure("density", figure, f"At ratio {ratio:g}.")
    study.save_model("student", student)
    study.save_model("teacher", teacher)


def build(
    options: Options, study: hf.runner.Study
) -> tuple[hf.ThreeLayer, hf.ThreeLayer | None, hf.Teacher]:
    """The student, its start if it was trained here, and the teacher."""
    saved = None if options.model is None else hf.runner.load_run(options.model)
    if saved is None or options.teacher is not None:
        name = options.teacher or "hierarchy"
        teacher = hf.runner.load_teacher(name, k=options.k, link=options.link)
    elif "teacher" in saved.models:
        teacher = saved.model("teacher")
    elif "teacher" in (named := saved.config["options"]):
        settings = {name: named[name] for name in ("k", "coupling", "link") if name in named}
        teacher = hf.runner.load_teacher(named["teacher"] or "hierarchy", **settings)
    else:
        raise ValueError(f"The run in {options.model} names no teacher. Give --teacher.")

    def reduced(model: hf.ThreeLayer) -> hf.ThreeLayer:
        """Only the inner products of W and the teacher count, so k + m coordinates hold them."""
        W, frame = np.asarray(model.W), np.asarray(teacher.frame(model.dimension))
        axes, sizes, _ = np.linalg.svd(W - W @ frame.T @ frame, full_matrices=False)
        W = np.hstack([W @ frame.T, (axes * sizes)[:, : model.dimension - teacher.k]])
        cast = functools.partial(np.asarray, dtype=study.dtype)
        return hf.ThreeLayer.from_parts(cast(W), jax.tree.map(cast, model.head))

    on_axes = hf.Teacher(teacher.target, k=teacher.k)
    if saved is not None:
        return reduced(saved.model("student")), None, on_axes
    d, link = max(TRAINING_DIMENSION, teacher.dimension), hf.runner.load_link(options.link)
    start = hf.ThreeLayer.init(study.key, d, options.widths, row_norm=0.5, links=link)
    optimizer = hf.muon(0.05, clocks={"V": d**-0.5, "U": d**-0.5})
    task, method = hf.Task(start, teacher, hf.Gaussian(None)), hf.Simulate(1)
    trained = study.stage(
        "training", lambda: hf.evolve(task, optimizer, options.steps, key=study.key, method=method)
    )
    return reduced(trained.model()), reduced(start), on_axes


def kinds(theory: hf.spectra.Prediction) -> list[str]:
    """An aligned outlier is one of escape if it is negative, and learned if it tops the bulk."""
    positive = np.where(theory.locations > theory.edges[1], "learned", "flat")
    signs = np.where(theory.locations < 0, "escape", positive)
    return np.where(theory.teacher_overlaps >= ALIGNED, signs, "unaligned").tolist()


def report_outliers(
    study: hf.runner.Study, ratio: float, theory: hf.spectra.Prediction, found: hf.spectra.Agreement
) -> None:
    columns: dict = {"kind": kinds(theory), "critical_ratio": theory.critical_ratios}
    columns |= theory.estimate("locations").columns("location") | found.outliers.columns("measured")
    columns |= {"agrees": found.agrees, "alignment": theory.teacher_overlaps}
    columns |= found.alignments.columns("measured_alignment")
    rows = [dict(zip(columns, row)) for row in zip(*map(np.asarray, columns.values()))]
    text = f"At ratio {ratio:g} the Hessian has {len(rows)} outliers."
    for kind, place in (("learned", "above the bulk"), ("escape", "negative")):
        if not (mine := [row for row in rows if row["kind"] == kind]):
            text += f" There is no {kind} direction: no aligned outlier is {place}."
            continue
        alignment, least = max((row["alignment"], row["critical_ratio"]) for row in mine)
        when = f"from ratio {least:.3g} on" if least else "at every ratio"
        text += f" {kind.capitalize()} directions ({place}): {len(mine)}."
        text += f" The best aligned ({alignment:.2f}) is detached {when}."
    study.answer(text)
    caption = f"Outliers at ratio {ratio:g}. alignment is the eigenvector's weight on the teacher."
    study.table("outliers", rows, caption)
    study.summary(label=theory.label, edges=theory.edges, outliers=len(rows))
    study.arrays(**theory.estimate("locations").columns("locations"))


def report_agreement(study: hf.runner.Study, by_size: dict[int, hf.spectra.Agreement]) -> None:
    rows = [
        {"dimension": d, "agreeing": found.agrees.sum(), "distance": found.distance}
        | {"edge_gap": found.edge_gap, "outlier_gap": found.outlier_gap}
        for d, found in by_size.items()
    ]
    d, found = max(by_size.items())
    study.answer(
        f"The outliers are a conjecture. At d = {d}, {found.agrees.sum()} of {found.agrees.size} "
        "sampled ones are within two errors plus 2% of the spectrum's width of it."
    )
    caption = "distance is between distribution functions. Gaps are shares of the spectrum's width."
    study.table("convergence", rows, caption, evidence=hf.Evidence.MEASUREMENT)


def report_clipping(study: hf.runner.Study, clip: float | None, by_clip: dict) -> None:
    rows = {}
    for level, (theory, draws) in by_clip.items():
        row: dict = {"blocks": theory.label, "clipped_fraction": float(theory.clipped_fraction)}
        if np.isfinite(theory.edges).all():
            row |= dict(zip(("left", "right"), np.asarray(theory.edges)))
            row |= {kind: kinds(theory).count(kind) for kind in ("learned", "escape")}
        row["measured_right"] = hf.Estimate.of([x.bulk_eigenvalues[-1] for x in draws])
        rows[level] = row | {"norm_effect": hf.Estimate.of([x.clip_effect for x in draws])}
    if clip:
        changed = rows[clip]["clipped_fraction"]
        study.answer(
            f"The blocks are clipped at {clip:g}, which changes {changed:.1%} of them. So this is "
            "not the raw Hessian."
        )
    caption = "norm_effect is the operator norm of the change that clipping makes to the Hessian."
    study.table("clipping", rows.values(), caption)
