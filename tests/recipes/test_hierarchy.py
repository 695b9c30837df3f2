import numpy as np

import hierflow as hf


def test_order_two_comes_first_but_tuned_optimizers_do_without_it(tmp_path):
    run = hf.runner.run_recipe("hierarchy", tmp_path / "run", quick=True)
    assert run.summary["order_two_first"] == 4 and run.arrays["flow_ok"].all()
    assert (np.diff(run.arrays["flow_loss"]) < 1e-7).all()
    # The Schur complements start far apart, which is what orders the sectors.
    two, three, four = (run.arrays[f"flow_S{r}"][:, 0, -1] for r in (2, 3, 4))
    assert (two > 10 * three).all() and (three > 10 * four).all()

    # Tuned, with momentum, order 3 is learned without order 2 in the loss. The teacher's
    # hierarchy still helps order 4.
    learned = lambda **wanted: sum(
        row["learned"] for row in run.tables["controls"] if wanted.items() <= row.items()
    )
    assert learned(case="order 2 dropped", order=3) >= 9
    assert learned(case="unchanged", order=4) > 2 * learned(case="flat teacher", order=4)
