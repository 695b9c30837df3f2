"""How likely a model finds each of a small set of answers, such as the labels of a task."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from ...control import Controller
from ..network.model import LanguageModel, check_controller
from ..text.batches import Packing
from ..text.encoding import encode, is_templated, stop_tokens
from ..text.fields import Example, parse_prompt
from ..text.splits import Progress, counted, per_example, silent
from .losses import token_scores

# Each answer costs one more pass over the examples.
_MOST_ANSWERS = 16


def small_set_of_answers(examples: Sequence[Example]) -> list[str] | None:
    """The completions, if they are labels: 2 to 16 texts that occur twice each on average."""
    answers = sorted({example.completion for example in examples})
    is_small = 2 <= len(answers) <= min(_MOST_ANSWERS, len(examples) / 2)
    return answers if is_small and all(e.prompt and e.completion for e in examples) else None


def answer_probabilities(
    model: LanguageModel,
    prompts: Sequence[str | Example | Mapping | Sequence[Mapping]],
    answers: Sequence[str],
    controller: Controller | None = None,
    *,
    packing: Packing = Packing(),
    progress: Progress = silent,
) -> Float[np.ndarray, "prompts answers"]:
    """The probability of each answer to each prompt, given that the model writes one of them.

    A prompt is a text, a list of chat messages, or an example, whose own answer is left out. The
    end token is not scored, since a base model was never taught to stop. Where one answer begins
    another, as `"no"` begins `"no idea"`, the shorter has only the probability that the longer
    leaves. Each answer costs one pass over the prompts.
    """
    if isinstance(prompts, str) or isinstance(answers, str) or not len(prompts):
        raise ValueError("prompts and answers must both be lists.")
    if len(set(answers)) < max(len(answers), 2) or not all(answers):
        raise ValueError(f"answers must be two or more different texts, but they are {answers}.")
    pairs = [_answered(prompt, answer) for prompt in prompts for answer in answers]
    check_controller(model, controller, is_templated(pairs, packing.chat))
    # With an end token, a chat's answer follows the very tokens from which generation starts.
    stops = stop_tokens(model.tokenizer)
    packing = dataclasses.replace(packing, end_token=bool(stops))
    batch, tap = packing.pack(model, pairs)[0], controller and controller.without_identity()
    losses = [
        per_example(row, np.where(np.isin(row.targets, stops), 0, token_scores(model, row, tap)[0]))
        for row in counted(iter(batch), len(batch), "Scoring each answer", progress)
    ]
    logs = -np.concatenate(losses).reshape(len(prompts), len(answers))
    shares = np.exp(logs - logs.max(1, keepdims=True))

    first = pairs[: len(answers)]
    encoded = [encode(model.tokenizer, pair, packing.chat, bool(stops))[0] for pair in first]
    spelled = [ids[flags & ~np.isin(ids, stops)].tolist() for ids, flags in encoded]
    # The longest come first, so that what is taken from a shorter one is never taken twice.
    for short in sorted(range(len(answers)), key=lambda index: -len(spelled[index])):
        own = spelled[short]
        longer = [ids != own and ids[: len(own)] == own for ids in spelled]
        shares[:, short] = np.maximum(shares[:, short] - shares[:, longer].sum(1), 0)
    return shares / shares.sum(1, keepdims=True)


def _answered(prompt: str | Example | Mapping | Sequence[Mapping], answer: str) -> Example:
    if isinstance(prompt, str):
        prompt = Example(prompt, "")
    elif not isinstance(prompt, Example):
        fields = prompt if isinstance(prompt, Mapping) else {"messages": list(prompt)}
        prompt = parse_prompt(list(fields.items()))[0]
    if not prompt.prompt:
        raise ValueError("An answer needs a prompt before it, but one is empty.")
    messages = prompt.messages and (*prompt.messages[:-1], ("assistant", answer))
    return dataclasses.replace(prompt, completion=answer, messages=messages)
