import numpy as np

from hierflow.runner.store.inputs import Inputs


def test_an_edit_shows_in_a_file_that_numpy_reads(tmp_path):
    np.savetxt(tmp_path / "data.txt", [1.0])
    with Inputs(tmp_path / "run") as inputs:
        np.loadtxt(tmp_path / "data.txt")
    record = inputs.record()
    assert Inputs(tmp_path / "run").edited_since(record) == []
    np.savetxt(tmp_path / "data.txt", [1.0, 2.0])
    assert Inputs(tmp_path / "run").edited_since(record) == [str((tmp_path / "data.txt").resolve())]
