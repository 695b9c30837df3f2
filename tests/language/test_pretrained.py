"""The public models, against logits that PyTorch gave."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import hierflow as hf
from hierflow.language.gating.ntkmirror import from_state, to_state

pytestmark = pytest.mark.download

MODELS = json.loads((Path(__file__).parents[1] / "data/language_models.json").read_text())["models"]
DISTILGPT2, _, SMOLLM2 = MODELS


@pytest.fixture(scope="module")
def named(request):
    try:
        return request.param, hf.language.load(request.param)
    except OSError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("named", MODELS, indirect=True)
def test_logits_match_pytorch_with_and_without_gates(named):
    name, model = named
    controller = hf.Controller(*zip(*MODELS[name]["gates"]))
    for case in MODELS[name]["cases"]:
        ids = case["token_ids"]
        assert model.tokenizer.encode(case["text"]) == ids
        for expected, gates in ((case["base"], None), (case["gated"], controller)):
            # Later tokens cannot change earlier logits, and one length needs one compilation.
            logits = np.asarray(model.logits(ids + [0] * (18 - len(ids)), gates))[: len(ids)]
            assert np.argsort(-logits[-1])[:8].tolist() == expected["top8_ids"]
            np.testing.assert_allclose(
                logits[-1, expected["top8_ids"]], expected["top8_logits"], atol=1e-3, rtol=0
            )
            losses = -scipy.special.log_softmax(logits, -1)[np.arange(len(ids) - 1), ids[1:]]
            assert losses.mean() == pytest.approx(expected["mean_nll"], abs=1e-3)


@pytest.mark.parametrize("named", [DISTILGPT2], indirect=True)
def test_a_controller_of_ntkmirror_gives_its_recorded_logits_after_a_round_trip(named):
    recorded = json.loads((Path(__file__).parents[1] / "data/ntkmirror.json").read_text())
    model, first = named[1], from_state(recorded["state"])
    controller = from_state(to_state(model, first))
    np.testing.assert_allclose(controller.values, first.values, atol=1e-8)
    for text in recorded["texts"]:
        logits = model.logits(text["token_ids"], controller)[-1, :64]
        np.testing.assert_allclose(logits, text["gated_last_logits"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("named", [SMOLLM2], indirect=True)
def test_a_chat_has_transformers_tokens_and_supervises_its_end_of_turn(named, tiny_reference):
    _, model = named
    batch, _ = hf.language.pack(model, [{"messages": tiny_reference["chat"]}])
    assert batch.tokens[batch.real].tolist() == tiny_reference["smollm2_chat_ids"][:-2]
    supervised = model.tokenizer.decode(batch.targets[batch.supervised])
    assert supervised == "Yes, at 10.<|im_end|>No.<|im_end|>"
