"""Writes tiny_decoders.json. Run `python -m tests.data.make_tiny_decoders` with PyTorch."""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.language.helpers import SETTINGS, TOKENS, write_checkpoint

CHAT = [
    {"role": "user", "content": "Is the ferry running?"},
    {"role": "assistant", "content": "Yes, at 10."},
    {"role": "user", "content": "And tomorrow?"},
    {"role": "assistant", "content": "No."},
]


def gated_logits(kind, folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, info = load(
        write_checkpoint(folder, kind),
        attn_implementation="eager",
        dtype=torch.float64,
        output_loading_info=True,
    )
    assert not any(info.values()), info
    blocks = model.transformer.h if "gpt2" in kind else model.model.layers
    scale = lambda channel, value: (value * torch.eye(16, dtype=torch.float64)[channel]).exp()
    blocks[0].register_forward_pre_hook(lambda _, args: (args[0] * scale(2, -0.4), *args[1:]))
    blocks[0].register_forward_hook(lambda _, __, output: output * scale(7, 0.5))
    blocks[1].register_forward_hook(lambda _, __, output: output * scale(3, 0.3))
    logits = model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0, :, :3]
    return [round(value, 8) for value in logits.flatten().tolist()]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        logits = {kind: gated_logits(kind, Path(scratch, kind)) for kind in SETTINGS}
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    document = {
        "method": f"make_tiny_decoders.py, with torch {torch.__version__} and transformers "
        f"{transformers.__version__} in float64: the first 3 logits at each position, with gates.",
        "gates": [["0.input", 2, -0.4], [0, 7, 0.5], [1, 3, 0.3]],
        "logits": logits,
        "chat": CHAT,
        "smollm2_chat_ids": tokenizer.apply_chat_template(CHAT)["input_ids"],
    }
    Path(__file__).with_name("tiny_decoders.json").write_text(json.dumps(document) + "\n")


if __name__ == "__main__":
    main()
