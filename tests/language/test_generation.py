import dataclasses

import jax
import numpy as np
import pytest
import scipy.special

import hierflow as hf
from hierflow.language import Decoding, generate, generate_batch
from hierflow.language.gating.generation import _advance
from tests.language.helpers import TOKENS, write_checkpoint


@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
def test_the_cache_gives_the_logits_of_a_whole_pass(kind, tmp_path, gates, monkeypatch):
    model, seen = hf.language.load(write_checkpoint(tmp_path, kind), dtype="float64"), []

    def watched(*arguments):
        logits, cache = _advance(*arguments)
        seen.append(np.asarray(logits)[0])
        return logits, cache

    monkeypatch.setattr("hierflow.language.gating.generation._advance", watched)
    new = generate(model, TOKENS[:5], gates, max_tokens=9, temperature=2.0, key=jax.random.key(1))
    assert (len(new.token_ids), new.stop, new.text) == (9, "max_tokens", None)
    whole = np.asarray(model.logits([*TOKENS[:5], *new.token_ids], gates))
    np.testing.assert_allclose(seen, whole[4:-1], atol=1e-12)


def test_text_is_greedy_stops_at_an_end_token_and_compiles_once(gpt2, gates):
    new = generate(gpt2, "Hello", gates, max_tokens=8)
    compiled = _advance._cache_size()
    logits = np.asarray(gpt2.logits([*b"Hello", *new.token_ids], gates))
    assert new.token_ids == tuple(logits[4:-1].argmax(-1))
    assert new.text == gpt2.tokenizer.decode(new.token_ids)
    tokenizer = dataclasses.replace(gpt2.tokenizer, stop_ids=new.token_ids[:1])
    ended = generate(dataclasses.replace(gpt2, tokenizer=tokenizer), "Hello", gates, max_tokens=3)
    assert (ended.text, ended.token_ids, ended.stop) == ("", new.token_ids[:1], "end_token")
    generate(gpt2, "Hi there", gates, max_tokens=4)
    assert _advance._cache_size() == compiled


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_batch_gives_what_each_prompt_gives_alone(temperature, llama, gates, key):
    prompts = ["a", "Hello there, you", "x" * 62]
    batch, alone = (
        generate_batch(llama, prompts, gates, Decoding(6, temperature, batch_size=size), key=key)
        for size in (3, 1)
    )
    assert batch == alone and [len(new.token_ids) for new in batch] == [6, 6, 3]


def test_a_stop_string_ends_the_text_even_across_tokens(gpt2, monkeypatch):
    written = iter(b"one. two!")
    monkeypatch.setattr(Decoding, "sampler", lambda self, key: lambda logits: next(written))
    new = generate(gpt2, "Hello", max_tokens=9, stop=["two", "e. "])
    assert (new.text, new.stop, bytes(new.token_ids)) == ("on", "stop_string", b"one. ")


def test_exact_match_counts_the_examples_that_generation_gets_right(gpt2):
    ids = lambda prompt: generate(gpt2, list(prompt.encode()), max_tokens=2).token_ids
    written = {prompt: ids(prompt) for prompt in "cdefghijklmnopqrstuvwxyz"}
    pairs = [(p, bytes(new).decode()) for p, new in written.items() if max(new) < 128][:3]
    pairs[0] = (pairs[0][0], pairs[0][1][0] + "~")
    scores = hf.language.evaluate(gpt2, pairs)
    assert (scores.accuracy, scores.exact_match) == (5 / 6, 2 / 3)
    assert scores.exact_match_error == pytest.approx(np.std([0, 1, 1], ddof=1) / np.sqrt(3))


def test_generation_stops_at_the_context(gpt2):
    new = generate(gpt2, [7] * 64, max_tokens=5)
    assert (len(new.token_ids), new.stop) == (1, "context")


@pytest.mark.parametrize("top_k, top_p, kept", [(None, 1.0, 4), (3, 1.0, 3), (None, 0.6, 2)])
def test_sampling_follows_the_tempered_distribution(top_k, top_p, kept, key):
    logits = np.array([0.0, 2.0, -1.0, 1.0])
    expected = np.where(logits >= np.sort(logits)[-kept], scipy.special.softmax(logits / 2), 0)
    choose = Decoding(temperature=2.0, top_k=top_k, top_p=top_p).sampler(key)
    shares = np.bincount([choose(logits) for _ in range(4000)], minlength=4) / 4000
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.03)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(
    "prompt, options, message",
    [
        ("", {}, "prompt is empty"),
        ("x" * 65, {}, "context is 64"),
        ("x", {"temperature": 1.0}, "needs a key"),
        ("x", {"temperature": -1.0}, "temperature"),
        ("x", {"top_k": 5}, "temperature above zero"),
        ("x", {"top_p": 0.0}, "top_p must be"),
    ],
)
def test_bad_options_are_refused(prompt, options, message, gpt2):
    with pytest.raises(ValueError, match=message):
        generate(gpt2, prompt, **options)
