"""`hierflow gates eval` and `generate`."""

import dataclasses
from pathlib import Path
from typing import Any

from ... import language
from ..._core.results import Estimate
from ...language.gating.generation import as_prompt
from ...language.text.examples import read_prompts
from .console import Console, table
from .options import File, Outcome, Packer, Reader, flags_of, key_of

_SCORES = {"loss": "loss", "token accuracy": "accuracy", "exact match": "exact_match"}


class Eval(Packer):
    examples: File
    """Examples that the controller was not fitted on."""
    controller: Path | None = None
    """A controller file."""
    answers: tuple[str, ...] = ()
    """Both models choose among these; by default the completions, if 2 to 16 and they repeat."""

    def run(self, console: Console) -> Outcome:
        examples, options = self.read(self.examples), self.packing()
        options["answers"] = self.answers or "auto"
        model, controller = self.load(self.controller)
        scores = language.evaluate(model, examples, controller, **options, progress=console)
        return describe_scores(scores, is_gated=controller is not None)


def numbers(scores: language.Evaluation) -> dict[str, Any]:
    """An evaluation's fields, for the JSON."""
    return {name: v for name, v in vars(scores).items() if name not in ("status", "evidence")}


def describe_scores(scores: language.Evaluation, is_gated: bool = True) -> Outcome:
    """The scores of the base model and of any controller, and their tables."""
    scores.status.raise_if_failed("The evaluation")
    result = numbers(scores)
    patterns = {"base": "base_{}"} | ({"gated": "{}", "change": "{}_change"} if is_gated else {})
    columns = _SCORES | ({"likeliest answer": "choice_accuracy"} if scores.answers else {})
    rows = [{"": label} for label in patterns]
    for row, pattern in zip(rows, patterns.values()):
        for title, name in zip(columns, map(pattern.format, columns.values())):
            row[title] = f"{Estimate(result[name], result[f'{name}_error']):.4f}"
    text = f"{scores.usage}. Errors are standard errors over examples.\n{table(rows)}"
    if scores.answers:
        text += "\nCompare the models by the likeliest answer, which needs no skill at the format."
        labels = list(map(repr, scores.answers))
        for name in ("base", "gated")[: 1 + is_gated]:
            counts = zip(labels, result[patterns[name].format("confusions")])
            lines = [{"": label, **dict(zip(labels, own))} for label, own in counts]
            text += f"\n\nRight answers (rows) and the {name} model's choices:\n{table(lines)}"
    return result, text


_Decoding: Any = flags_of(
    language.Decoding, "max_tokens", "temperature", "top_k", "top_p", "stop", "chat", "batch_size"
)


class Generate(_Decoding, Reader):
    prompt: str | None = None
    """The text to continue."""
    prompts: Path | None = None
    """Or a file of them: one to a line in a .txt file, or examples with or without completions."""
    controller: Path | None = None
    """A controller file."""
    memory: Path | None = None
    """Or a folder of controllers, of which each prompt gets the nearest, or none."""
    compare: bool = False
    """Also show the base model's text, from the same seed."""
    seed: int = 0
    """The seed of the sampling."""

    def run(self, console: Console) -> Outcome:
        if (self.prompt is None) == (self.prompts is None):
            raise ValueError("Give either --prompt TEXT or --prompts FILE.")
        self.refuse_both("controller", "memory")
        if self.compare and not (self.controller or self.memory):
            raise ValueError("--compare needs a --controller or a --memory to compare with.")
        decoding = language.Decoding(**self.given(language.Decoding))
        prompts: list[Any] = [self.prompt]
        if self.prompts is not None:
            prompts = read_prompts(self.prompts, encoding=self.encoding)
        common: dict[str, Any] = {"key": key_of(self.seed), "progress": console}
        model, controller = self.load(self.controller)
        if self.memory:
            texts = language.Memory(self.memory).generate(model, prompts, decoding, **common)
        else:
            texts = language.generate_batch(model, prompts, controller, decoding, **common)
        results = [dataclasses.asdict(text) for text in texts]
        if self.compare:
            bases = language.generate_batch(model, prompts, None, decoding, **common)
            results = [{**result, "base": base} for result, base in zip(results, bases)]
        shown = [self._shown(result) for result in results]
        if self.prompts is None:
            return results[0], shown[0]
        asked: list[Any] = [as_prompt(prompt, self.chat)[0] for prompt in prompts]
        titles = [own if isinstance(own, str) else own[-1].get("content") for own in asked]
        listed = [{"prompt": prompt, **result} for prompt, result in zip(asked, results)]
        return {"generations": listed}, "\n\n".join(map("=== {}\n{}".format, titles, shown))

    def _shown(self, result: dict[str, Any]) -> str:
        chosen = f"controller {result['controller']}" if result["controller"] else "no controller"
        label = chosen if self.memory else "gated"
        text = f"--- {label}\n{result['text']}" if self.memory or self.compare else result["text"]
        return f"--- base\n{result['base'].text}\n{text}" if self.compare else text
