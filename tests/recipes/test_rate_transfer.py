import numpy as np
from hierflow.recipes import rate_transfer

import hierflow as hf
from tests.recipes.made_up import said


def test_muons_best_rate_falls_with_the_width_unless_it_is_matched(tmp_path, monkeypatch):
    # Compiling is nearly all of the cost. The next test has the comparison with other optimizers.
    monkeypatch.setattr(rate_transfer, "RULES", {"Muon": rate_transfer.RULES["Muon"]})
    with hf.runner.open_study(tmp_path / "run", "rate-transfer") as study:
        rate_transfer.run(rate_transfer.Options(widths=(8, 64), steps=15, seeds=4), study)
    rows = hf.runner.load_run(tmp_path / "run").tables["exponents"]
    plain, matched = (row for row in rows if row["optimizer"] == "Muon")
    assert plain["exponent_high"] < 0 and matched["exponent_low"] < 0 < matched["exponent_high"]
    assert plain["exponent_low"] < -0.5 < plain["exponent_high"]  # The power in the wide limit.


def test_the_answer_follows_the_runs():
    def transfer(optima, least):
        rates, sweeps = 2.0 ** np.arange(-8, 1), []
        for optimum in optima:
            risks = least * np.exp(np.log(rates / optimum) ** 2)[:, None] * np.linspace(1, 1.1, 4)
            sweeps.append(
                hf.dynamics.Sweep.of(rates, risks[..., None, None], None, [9], goal="risk")
            )
        return hf.dynamics.Transfer(np.array([4, 64]), tuple(sweeps))

    def answer(muon):
        both = {"Adam": transfer([0.1, 0.1], 1.0), "Muon": muon}
        return said(rate_transfer.report, {rate_transfer.PLAIN: both, rate_transfer.MATCHED: both})

    falling = answer(transfer([0.1, 0.01], 0.5))
    assert "Muon falls" in falling and "Adam shows no trend" in falling
    assert "Adam: lower at 4, 64" in falling
    assert "Adam: higher at 4, 64" in answer(transfer([0.01, 0.1], 2.0))
    assert "Muon gets no verdict" in answer(transfer([0.1, 9], 1.0))
