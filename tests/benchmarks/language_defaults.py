"""The measurements behind the defaults of `fit_controller`.

    python -m tests.benchmarks.language_defaults rates|defaults

`rates` compares learning rates in fits of a fixed length. `defaults` fits with no options, and
compares the answers with those of the exported adapter in PyTorch, in float32 and in bfloat16.
"""

import sys
import tempfile
import time

import hierflow as hf
from tests.benchmarks.language_tasks import draw

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = 48
# The model, the task, the tokens in a row, the steps and the rates.
RATES = [
    (GPT2, "reviews", 96, 60, (0.03, 0.1)),
    (GPT2, "topics", 96, 70, (0.03, 0.1)),
    (GPT2, "routing", 160, 80, (0.05, 0.1)),
    (SMOL, "reviews", 112, 30, (0.03, 0.1)),
]
# The model, the task and the number of examples.
DEFAULTS = [
    (GPT2, "intents", 100),
    (GPT2, "kinds", 100),
    (GPT2, "topics", 30),
    (GPT2, "extraction", 1000),
    (SMOL, "kinds", 100),
]


def rates():
    for name, task, tokens, steps, tried in RATES:
        model, (train, _) = hf.language.load(name), draw(task, 0, (100, HELD_OUT))
        packing = hf.language.Packing(tokens, end_token=True)
        for rate in tried:
            training = hf.language.Training(steps, rate)
            fit = hf.language.fit_controller(model, train, training=training, packing=packing)
            print(name, task, rate, fit.validation.losses.round(3), flush=True)


def adapter_answers(name, folder, prompts, dtype):
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    written = peft.PeftModel.from_pretrained(base, folder).generate(**inputs, max_new_tokens=10)
    return tokenizer.batch_decode(written[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def defaults():
    for name, task, size in DEFAULTS:
        model, (train, test) = hf.language.load(name), draw(task, 0, (size, HELD_OUT))
        start = time.process_time()
        fit = hf.language.fit_controller(model, train)
        seconds = time.process_time() - start
        prompts, decoding = [example.prompt for example in test], hf.language.Decoding(10)
        written = hf.language.generate_batch(model, prompts, fit.controller, decoding)
        right = sum(own.text == example.completion for own, example in zip(written, test))
        print(
            f"{name}, {task}, {size}: {len(fit.losses) - 1} steps, "
            f"kept {fit.validation.best.step}, {right} of {HELD_OUT} right, "
            f"forgot {fit.forgetting.loss_change:.2f}, "
            f"{seconds:.0f} CPU-seconds; validation {fit.validation.losses.round(3).tolist()}",
            flush=True,
        )
        if size == 100:
            with tempfile.TemporaryDirectory() as folder:
                hf.language.export_peft(model, fit.controller, f"{folder}/adapter")
                for dtype in ("float32", "bfloat16"):
                    answers = adapter_answers(name, f"{folder}/adapter", prompts, dtype)
                    same = sum(own.text == answer for own, answer in zip(written, answers))
                    print(f"    {same} of {HELD_OUT} the same in PEFT, in {dtype}", flush=True)


if __name__ == "__main__":
    {"rates": rates, "defaults": defaults}[sys.argv[1]]()
