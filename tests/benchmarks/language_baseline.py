"""The plain PyTorch side of `language.py`: transformers, forward hooks, torch.func and dual CG.

It reads a workload as one line of JSON. Each further line names a task, which it runs once and
answers with the seconds taken and a number to check. It needs torch and transformers only.
"""

import json
import sys
import time

import torch
import transformers


class Gated:
    """Logits at the supervised places of a padded batch, as a function of the gate values."""

    def __init__(self, model, gates, examples):
        self.model = model
        self.sites, self.channels = torch.tensor(gates).T
        length = max(len(ids) for ids, _ in examples)
        padded = lambda rows: torch.tensor([row + [0] * (length - len(row)) for row in rows])
        ids = padded([ids for ids, _ in examples])
        self.inputs = ids[:, :-1]
        self.mask = padded([[1] * len(ids) for ids, _ in examples])[:, :-1]
        self.supervised = padded([flags for _, flags in examples])[:, 1:].bool()
        self.targets = ids[:, 1:][self.supervised]

    def __call__(self, values):
        blocks = self.model.transformer.h
        logs = torch.zeros(len(blocks), self.model.config.n_embd)
        scales = logs.index_put((self.sites, self.channels), values).exp()
        hooks = [
            block.register_forward_hook(lambda _, __, output, scale=scale: output * scale)
            for block, scale in zip(blocks, scales)
        ]
        try:
            output = self.model(self.inputs, attention_mask=self.mask, use_cache=False)
        finally:
            for hook in hooks:
                hook.remove()
        return output.logits[self.supervised]


def tangent(model, workload):
    gated, zero = Gated(model, workload["gates"], workload["calibration"]), torch.zeros(128)
    targets = gated.targets[:, None]
    others = gated(zero).scatter(1, targets, -torch.inf).topk(workload["top_k"]).indices
    kept = torch.cat([targets, others], 1)

    def observable(values):
        logits = gated(values).gather(1, kept)
        return (logits - logits.mean(1, keepdim=True)).flatten()

    forward = lambda v: torch.func.jvp(observable, (zero,), (v,))[1]
    transpose = lambda y: torch.func.vjp(observable, zero)[1](y)[0]
    kept_graph = torch.func.vjp(observable, zero)[1]
    field = forward(torch.ones(128))

    def dual_cg(steps):
        point, error, direction = torch.zeros_like(field), field, field
        for _ in range(steps):
            image = forward(transpose(direction)) + 1e-4 * direction
            size = error @ error
            step = size / (direction @ image)
            point, error = point + step * direction, error - step * image
            direction = error + (error @ error) / size * direction
        return point.norm()

    ones = torch.ones(128)
    return {
        "pair": lambda: transpose(forward(ones)).norm(),
        "pair, kept graph": lambda: kept_graph(forward(ones))[0].norm(),
        "two iterations": lambda: dual_cg(2),
    }


def fit_step(model, examples):
    gates = [[site, channel] for site in range(6) for channel in range(768)]
    gated, values = Gated(model, gates, examples), torch.zeros(len(gates), requires_grad=True)
    optimizer = torch.optim.Adam([values], lr=5e-3)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(gated(values), gated.targets)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            values.clamp_(-0.05, 0.05)
        return loss.detach()

    return step


def main():
    workload = json.loads(input())
    torch.set_num_threads(workload["threads"])
    # Forward mode needs eager attention. Fitting does not, so it gets the faster fused kernel.
    attention = "sdpa" if "fits" in workload else "eager"
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(workload["model"], attn_implementation=attention).eval().requires_grad_(False)
    if "fits" in workload:
        tasks = {name: fit_step(model, examples) for name, examples in workload["fits"].items()}
    else:
        tasks = tangent(model, workload)
    for line in sys.stdin:
        start = time.perf_counter()
        check = float(tasks[line.strip()]())
        print(json.dumps([time.perf_counter() - start, check]), flush=True)


if __name__ == "__main__":
    main()
