"""A memory picks the controller whose examples resemble the prompt."""

from pathlib import Path

import numpy as np
import pytest

import hierflow as hf
from hierflow.language import Decoding, Memory
from hierflow.language.gating.memory import _activations

KINDS = {"sums": "{}1+2+3+4=", "shouts": "{} HEY!! HO!!"}
GATES = {"sums": hf.Controller([1], [3], [2.0]), "shouts": hf.Controller([1], [5], [2.0])}


@pytest.fixture(scope="module")
def memory(gpt2, tmp_path_factory):
    memory = Memory(tmp_path_factory.mktemp("memory") / "new")
    for name, prompt in KINDS.items():
        memory.add(name, gpt2, GATES[name], [(prompt.format(i), "x") for i in range(10, 20)])
    return memory


def test_a_key_is_the_mean_of_the_stream_after_the_first_token(gpt2):
    seen = {}
    gpt2.decoder(np.array(list(b"short")), lambda site, h, mask: seen.setdefault(site, h))
    keys = _activations(gpt2, ["short", "a prompt that pads the first one"])
    np.testing.assert_allclose(keys[0], seen[0][1:].mean(0), atol=1e-12)


def test_each_prompt_is_continued_with_its_own_controller_or_with_none(memory, gpt2):
    prompts = ["23 HEY!! HO!!", "the tide turns", "211+2+3+4="]
    results = memory.generate(gpt2, prompts, Decoding(max_tokens=4))
    assert [result.controller for result in results] == ["shouts", None, "sums"]
    for prompt, result in zip(prompts, results):
        alone = hf.language.generate(gpt2, prompt, GATES.get(result.controller), max_tokens=4)
        assert result.token_ids == alone.token_ids


def test_entries_are_listed_removed_and_never_replaced(memory, gpt2, llama):
    examples = ["one text", "another"]
    with pytest.raises(FileExistsError, match="already has 'sums'"):
        memory.add("sums", gpt2, GATES["shouts"], examples)
    with pytest.raises(ValueError, match="cannot name"):
        memory.add("../up", gpt2, GATES["sums"], examples)
    with pytest.raises(ValueError, match="another model"):
        memory.add("third", llama, GATES["sums"], examples)
    with pytest.raises(ValueError, match="another model"):
        memory.match(llama, ["x"])
    memory.add("third", gpt2, GATES["sums"], examples)
    assert [(e.name, e.examples) for e in memory.entries()] == [
        ("shouts", 10),
        ("sums", 10),
        ("third", 2),
    ]
    memory.remove("third")
    with pytest.raises(FileNotFoundError, match="no 'third'; it holds 'shouts', 'sums'"):
        memory.remove("third")
    assert memory.controller("sums").channels.tolist() == [3]


def test_a_released_memory_opens(memory, gpt2):
    prompts, stored = (
        ["211+2+3+4=", "the tide turns"],
        Memory(Path(__file__).parents[1] / "data/memory_v1"),
    )
    for old, new in zip(stored.match(gpt2, prompts), memory.match(gpt2, prompts)):
        assert old.name == new.name
        assert old.similarities["sums"] == pytest.approx(new.similarities["sums"])
    assert stored.controller("sums").values.tolist() == [2.0]
