"""Scores on a small set of answers, against the logits of each text alone."""

import numpy as np
import pytest
import scipy.special

import hierflow as hf
from tests.language.helpers import END

ANSWERS = [" x", " xy", " z"]
PAIRS = [(f"{i}?", ANSWERS[i % 3]) for i in range(6)]


def probability(model, prompt, answer, controller):
    ids = list(prompt) + list(answer.encode())
    shares = scipy.special.softmax(model.logits(ids[:-1], controller), -1)
    return shares[np.arange(len(prompt) - 1, len(ids) - 1), ids[len(prompt) :]].prod()


def exclusive(model, prompts, controller):
    found = np.array([[probability(model, p, a, controller) for a in ANSWERS] for p in prompts])
    found[:, 0] -= found[:, 1]  # Whatever begins " xy" also begins " x".
    return found / found.sum(1, keepdims=True)


def test_both_models_are_scored_by_their_likeliest_answer(gpt2, gates):
    scores = hf.language.evaluate(gpt2, PAIRS, 30 * gates, end_token=True)
    assert scores.answers == tuple(ANSWERS) and scores.base_exact_match == 0
    for prefix, controller in (("base_", 0 * gates), ("", 30 * gates)):
        expected = exclusive(gpt2, [prompt.encode() for prompt, _ in PAIRS], controller)
        np.testing.assert_allclose(getattr(scores, f"{prefix}probabilities"), expected, rtol=1e-9)
        counts = np.zeros((3, 3))
        np.add.at(counts, (np.arange(6) % 3, expected.argmax(1)), 1)
        np.testing.assert_array_equal(getattr(scores, f"{prefix}confusions"), counts)
        assert getattr(scores, f"{prefix}choice_accuracy") == np.trace(counts) / 6
    assert hf.language.evaluate(gpt2, PAIRS[:5]).probabilities is None
    with pytest.raises(ValueError, match="' z' is not among the answers"):
        hf.language.evaluate(gpt2, PAIRS, answers=ANSWERS[:2])


def test_the_answers_to_a_chat_follow_its_generation_prompt(llama):
    messages = [{"role": "user", "content": "Which?"}]
    prompt = llama.tokenizer.encode(llama.tokenizer.render(messages, reply=True))
    found = hf.language.answer_probabilities(llama, [messages], ANSWERS)
    np.testing.assert_allclose(found, exclusive(llama, [prompt], None), rtol=1e-9)


def test_token_accuracy_leaves_out_the_end_token(gpt2):
    prompts = [chr(code) for code in range(65, 123)]
    likeliest = {prompt: int(gpt2.logits([ord(prompt)])[-1].argmax()) for prompt in prompts}
    pairs = [(prompt, chr(token)) for prompt, token in likeliest.items() if 32 < token < 127][:4]
    assert all(gpt2.logits(list((p + c).encode()))[-1].argmax() != END for p, c in pairs)
    scores = hf.language.evaluate(gpt2, pairs, end_token=True, answers=None)
    assert (scores.accuracy, scores.exact_match, scores.usage.tokens) == (1, 0, 8)
