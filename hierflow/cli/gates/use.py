"""`hierflow gates eval` and `generate`."""

import dataclasses
from typing import Any

from ... import control, language
from ..._core.results import Estimate
from ...language.gating.generation import as_prompt
from ...language.text.examples import read_prompts
from . import options as flags
from .console import Console
from .shared import Outcome, computing, given, key_of, load, packing_flags, read, table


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
    packing = packing_flags(options)
    scores = language.evaluate(model, examples, controller, **packing, progress=console)
    scores.status.raise_if_failed("The evaluation")
    result, patterns = numbers(scores), {"base": "base_{}"}
    if controller is not None:
        patterns |= {"gated": "{}", "change": "{}_change"}
    columns = {"loss": "loss", "token accuracy": "accuracy", "exact match": "exact_match"}
    rows = [{"": label} for label in patterns]
    for row, pattern in zip(rows, patterns.values()):
        for title, name in zip(columns, map(pattern.format, columns.values())):
            row[title] = f"{Estimate(result[name], result[f'{name}_error']):.4f}"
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
        prompts = read_prompts(options.prompts, encoding=options.encoding)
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
    asked: list[Any] = [as_prompt(prompt, options.chat)[0] for prompt in prompts]
    titles = [own if isinstance(own, str) else own[-1].get("content") for own in asked]
    listed = [{"prompt": prompt, **result} for prompt, result in zip(asked, results)]
    return {"generations": listed}, "\n\n".join(map("=== {}\n{}".format, titles, shown))


def _shown(result: dict[str, Any], options: flags.Generate) -> str:
    label = "gated"
    if options.memory:
        label = f"controller {result['controller']}" if result["controller"] else "no controller"
    text = f"--- {label}\n{result['text']}" if options.memory or options.compare else result["text"]
    return f"--- base\n{result['base'].text}\n{text}" if options.compare else text
