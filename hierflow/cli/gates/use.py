"""`hierflow gates eval` and `generate`."""

import dataclasses
from typing import Any

from ... import control, language, runner
from ...language.text.examples import read_prompts
from . import options as flags
from .console import Console
from .shared import (
    PACKING,
    Outcome,
    computing,
    given,
    key_of,
    load,
    read,
    table,
)


def run_eval(options: flags.Eval, console: Console) -> Outcome:
    """Score examples."""
    examples = read(options.examples, options)
    with computing(options):
        model, controller = load(options, options.controller)
        return score(model, examples, controller, options, console)


def score(
    model: language.LanguageModel,
    examples: list[language.Example],
    controller: control.Controller | None,
    options: flags.Examples,
    console: Console,
) -> Outcome:
    """The scores of the base model and of any controller, and their table."""
    packing = given(options, PACKING)
    scores = language.evaluate(model, examples, controller, **packing, progress=console)
    scores.status.raise_if_failed("The evaluation")
    result, patterns = numbers(scores), {"base": "base_{}", "gated": "{}", "change": "{}_change"}
    cell = lambda name: f"{runner.Estimate(result[name], result[f'{name}_error']):.4f}"
    columns = {"loss": "loss", "token accuracy": "accuracy", "exact match": "exact_match"}
    rows = [
        {"": label, **{title: cell(pattern.format(name)) for title, name in columns.items()}}
        for label, pattern in patterns.items()
        if label == "base" or controller is not None
    ]
    return result, f"{scores.usage}. Errors are standard errors over examples.\n{table(rows)}"


def numbers(scores: language.Evaluation) -> dict[str, Any]:
    """An evaluation's fields, for the JSON."""
    return {name: v for name, v in vars(scores).items() if name not in ("status", "evidence")}


def run_generate(options: flags.Generate, console: Console) -> Outcome:
    """Continue one prompt, or a file of them."""
    if (options.prompt is None) == (options.prompts is None):
        raise ValueError("Give either --prompt TEXT or --prompts FILE.")
    if options.controller and options.memory:
        raise ValueError("Give --controller or --memory, not both.")
    if options.compare and not (options.controller or options.memory):
        raise ValueError("--compare needs a --controller or a --memory to compare with.")
    names = [field.name for field in dataclasses.fields(language.Decoding)]
    decoding = language.Decoding(**given(options, names))
    prompts: list[Any] = [options.prompt]
    if options.prompts is not None:
        prompts = read_prompts(options.prompts, encoding=options.encoding, chat=options.chat)
    with computing(options):
        common: dict[str, Any] = {"key": key_of(options.seed), "progress": console}
        model, controller = load(options, options.controller)
        if options.memory:
            texts = language.Memory(options.memory).generate(model, prompts, decoding, **common)
        else:
            texts = language.generate_batch(model, prompts, controller, decoding, **common)
        results = [dataclasses.asdict(text) for text in texts]
        if options.compare:
            bases = language.generate_batch(model, prompts, None, decoding, **common)
            results = [{**result, "base": base} for result, base in zip(results, bases)]
    shown = [_shown(result, options) for result in results]
    if options.prompts is None:
        return results[0], shown[0]
    last = lambda prompt: prompt if isinstance(prompt, str) else prompt[-1]["content"]
    listed = [{"prompt": prompt, **result} for prompt, result in zip(prompts, results)]
    text = "\n\n".join(f"=== {last(prompt)}\n{own}" for prompt, own in zip(prompts, shown))
    return {"generations": listed}, text


def _shown(result: dict[str, Any], options: flags.Generate) -> str:
    label = "gated"
    if options.memory:
        label = f"controller {result['controller']}" if result["controller"] else "no controller"
    text = f"--- {label}\n{result['text']}" if options.memory or options.compare else result["text"]
    return f"--- base\n{result['base'].text}\n{text}" if options.compare else text
