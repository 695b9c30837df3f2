"""A default fit of gates against PEFT's LoRA and (IA)^3, on distilgpt2.

    python -m tests.benchmarks.language_comparison RESULTS.jsonl

The task is to label model-written reviews. Its three sets share no wording and no item. Every
method trains until validation stops it, and keeps its best step. PEFT's methods get warm-up,
clipping, and a rate that is tuned on the first split's validation, by moving along a ladder until
both neighbours are worse. Results are appended, and finished ones are not run again.
"""

import functools
import itertools
import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
import peft
import torch
import transformers

import hierflow as hf
from hierflow.language.text.samples import other_text

MODEL, SPLITS = "distilbert/distilgpt2", range(3)
WORDINGS = (
    "The film was {}.|What a {} meal.|I found it {}.|Honestly, a {} phone.|Such a {} album.|"
    "The service is {}.|We had a {} stay.|This book is {}.|A truly {} show.|It looks {} to me.|"
    "My trip was {}.|They do {} work."
)
ITEMS = {
    " good": "great wonderful superb lovely brilliant delightful perfect fine charming splendid "
    "fantastic pleasant terrific marvelous gorgeous stunning fabulous beautiful nice solid "
    "remarkable flawless memorable stellar",
    " bad": "terrible dull horrible poor dreadful boring useless nasty disappointing mediocre "
    "lousy tedious pathetic miserable bland sloppy weak disgusting painful stupid worthless "
    "clumsy frustrating shabby",
}
# The stopping rule is that of a default fit.
EVERY, PATIENCE, LEAST_GAIN, MOST_STEPS = 10, 5, 0.002, 400
BATCH, WARM_UP = 8, 10
RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
LORA = functools.partial(peft.LoraConfig, fan_in_fan_out=True)
# Each method's configuration, and the rate from which its tuning starts.
METHODS = {
    "LoRA of equal size": (LORA(r=1, target_modules=["attn.c_proj"]), 0.03),
    "LoRA, PEFT's default": (LORA(), 0.01),
    "(IA)^3, PEFT's default": (peft.IA3Config(fan_in_fan_out=True), 0.1),
}
OTHER = other_text()[:16]


def split(seed):
    """96 examples to train on, 24 to validate and 48 to test."""
    random, sets = np.random.default_rng(seed), ([], [], [])
    wordings = np.split(random.permutation(WORDINGS.split("|")), [6, 9])
    for label, words in ITEMS.items():
        items = np.split(random.permutation(words.split()), [12, 16])
        for examples, texts, own, size in zip(sets, wordings, items, (48, 12, 24)):
            for text, word in random.permutation(list(itertools.product(texts, own)))[:size]:
                examples.append(hf.language.Example(f"{text.format(word)} Verdict:", label))
    return sets


def gates(seed):
    model, (train, validation, test) = hf.language.load(MODEL), split(seed)
    options = {"validation": hf.language.Validation(validation), "key": jax.random.key(seed)}
    fit = hf.language.fit_controller(model, train, **options, retention=None)
    scores = hf.language.evaluate(model, test, fit.controller, answers=None)
    other = hf.language.evaluate(model, OTHER, fit.controller, end_token=False)
    best = fit.validation.best
    result = {"size": fit.controller.size, "validation": best.loss, "step": best.step}
    result |= {"steps": len(fit.losses) - 1, "forgetting": other.loss_change}
    return result | {"loss": scores.loss, "exact_match": scores.exact_match}


def token_scores(network, tokenizer, examples):
    """The loss of each supervised token, and whether each example is wholly right."""
    rows, flags = [], []
    for example in examples:
        prompt = tokenizer.encode(example.prompt)
        answer = tokenizer.encode(example.completion) + [tokenizer.eos_token_id] * bool(prompt)
        rows.append(torch.tensor(prompt + answer))
        flags.append(torch.tensor([False] * len(prompt) + [True] * len(answer)))
    ids, supervised = (torch.nn.utils.rnn.pad_sequence(own, True) for own in (rows, flags))
    supervised, targets = supervised[:, 1:], ids[:, 1:][supervised[:, 1:]]
    logits = network.lm_head(network.transformer(ids[:, :-1]).last_hidden_state[supervised])
    right = torch.ones_like(supervised)
    right[supervised] = logits.argmax(-1) == targets
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none"), right.all(1)


def adapter(method, rate, seed):
    torch.manual_seed(seed)
    (train, validation, test), random = split(seed), np.random.default_rng(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    network = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    peft.get_peft_model(network, METHODS[method][0]).eval()  # As for gates, no dropout.
    trained = [weight for weight in network.parameters() if weight.requires_grad]

    @torch.no_grad()
    def score(examples):
        return [float(own.float().mean()) for own in token_scores(network, tokenizer, examples)]

    optimizer, base, scores = torch.optim.Adam(trained, rate), score(OTHER)[0], []
    order = itertools.chain.from_iterable(random.permutation(len(train)) for _ in range(MOST_STEPS))
    for step in range(1, MOST_STEPS + 1):
        optimizer.param_groups[0]["lr"] = rate * min(step / WARM_UP, 1)
        batch = [train[index] for index in itertools.islice(order, BATCH)]
        optimizer.zero_grad()
        token_scores(network, tokenizer, batch)[0].mean().backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        if step % EVERY:
            continue
        scores.append(score(validation)[0])
        if scores[-1] == min(scores):
            best_step, kept = step, [weight.detach().clone() for weight in trained]
        earlier = min(scores[:-PATIENCE], default=np.inf)
        if scores[-1] < LEAST_GAIN or min(scores[-PATIENCE:]) >= earlier - LEAST_GAIN:
            break
    for weight, value in zip(trained, kept):
        weight.data = value
    result = {"size": sum(map(torch.numel, trained)), "validation": min(scores), "step": best_step}
    result |= {"steps": step, "forgetting": score(OTHER)[0] - base}
    return result | dict(zip(("loss", "exact_match"), score(test)))


def measured(file, method, rate, seed):
    name = {"method": method, "rate": rate, "seed": seed}
    for record in map(json.loads, file.read_text().splitlines()):
        if name.items() <= record.items():
            return record
    start = time.process_time()
    record = name | (gates(seed) if method == "gates" else adapter(method, rate, seed))
    with file.open("a") as results:
        print(json.dumps(record | {"seconds": time.process_time() - start}), file=results)
    return record


def tuned_rate(file, method):
    best, last = METHODS[method][1], None
    while best != last:
        index = RATES.index(best)
        near = RATES[max(index - 1, 0) : index + 2]
        last, best = best, min(near, key=lambda rate: measured(file, method, rate, 0)["validation"])
    return best


def main(file):
    file.touch()
    rates = {"gates": None} | {method: tuned_rate(file, method) for method in METHODS}
    by_split = [[measured(file, *setting, seed) for setting in rates.items()] for seed in SPLITS]
    for (method, rate), runs in zip(rates.items(), zip(*by_split)):
        cells = [method, runs[0]["size"], rate, [run["step"] for run in runs]]
        for column in ("loss", "exact_match", "forgetting"):
            cells.append(f"{hf.Estimate.of([run[column] for run in runs]):.2f}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
