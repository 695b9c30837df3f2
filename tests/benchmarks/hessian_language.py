"""The curvature of distilgpt2 on a few examples, against PyTorch, with the peak of memory.

python -m tests.benchmarks.hessian_language hierflow [EXAMPLES]
python -m tests.benchmarks.hessian_language torch [EXAMPLES]

PyTorch's eigenvalues come from its own model and loss, double backpropagation and plain Lanczos.
"""

import resource
import sys
import time

import jax
import numpy as np
import scipy.linalg

import hierflow as hf

NAME, COUNT, BLOCKS = "distilbert/distilgpt2", 2, (0,)
EXAMPLES = hf.language.sample_examples()[: int(sys.argv[2]) if len(sys.argv) > 2 else 4]


def show(label, values):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts kilobytes.
    print(f"{label}: {values}; {time.process_time():.0f} CPU s, {peak:.2f} GB so far", flush=True)


def with_hierflow():
    model = hf.language.load(NAME)
    batch = hf.language.pack(model, EXAMPLES, batch_tokens=64)[0]
    tokens_a_row = batch.count() / len(batch)

    def row_loss(model, row):
        rows = jax.tree.map(lambda leaf: leaf[None], row)
        return hf.language.completion_loss(model, rows) * row.supervised.sum() / tokens_a_row

    def curvature(parameters=None):
        return hf.spectra.hessian(row_loss, model, batch, parameters=parameters, chunk_size=1)

    def top(label, count, parameters=None):
        found = hf.spectra.eigenpairs(curvature(parameters), count, tolerance=0.01)
        show(label, f"{found.values} in {found.steps} products, {found.status.name}")

    print(f"{batch.tokens.shape} tokens")
    top("whole", COUNT)
    for block in BLOCKS:
        top(f"block {block}", 1, f"decoder.blocks.{block}")
    whole = curvature()
    density = hf.spectra.lanczos_density(whole, key=jax.random.key(0), probes=2, steps=6)
    show("trace of the square", f"{whole.in_size() * np.array(density.mean(np.square))}")


def with_torch():
    import torch
    import transformers

    torch.set_num_threads(1)  # Only then does the next setting reach all the work.
    torch.set_flush_denormal(True)  # Unlikely tokens give denormals, which are slow.
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager")
    tokenizer, total, tokens = transformers.AutoTokenizer.from_pretrained(NAME), 0, 0
    for example in EXAMPLES:
        prompt, completion = tokenizer.encode(example.prompt), tokenizer.encode(example.completion)
        logits = model.eval()(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(
            logits, torch.tensor(completion), reduction="sum"
        )
        tokens += len(completion)

    def top(label, count, module):
        leaves = list(module.parameters())
        gradient = torch.autograd.grad(total / tokens, leaves, create_graph=True)

        def dot(left, right):
            return sum(float((a * b).sum()) for a, b in zip(left, right))

        rest = [torch.randn_like(leaf) for leaf in leaves]
        current, diagonal, lengths = [torch.zeros_like(leaf) for leaf in leaves], [], []
        for _ in range(12):
            lengths.append(dot(rest, rest) ** 0.5)
            previous, current = current, [leaf / lengths[-1] for leaf in rest]
            rest = torch.autograd.grad(gradient, leaves, current, retain_graph=True)
            diagonal.append(dot(current, rest))
            for leaf, now, before in zip(rest, current, previous):
                leaf.sub_(now, alpha=diagonal[-1]).sub_(before, alpha=lengths[-1])
            values = scipy.linalg.eigvalsh_tridiagonal(diagonal, lengths[1:])
            show(f"{label}, step {len(diagonal)}", values[::-1][:count])

    top("whole", COUNT, model)
    for block in BLOCKS:
        top(f"block {block}", 1, model.transformer.h[block])


if __name__ == "__main__":
    {"hierflow": with_hierflow, "torch": with_torch}[sys.argv[1]]()
