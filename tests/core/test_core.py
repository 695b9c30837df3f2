import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hierflow as hf
from hierflow._core import checks, chunks, files
from hierflow._core.results import AbstractResult


@pytest.mark.parametrize(("size", "devices"), [(None, 1), (4, 1), (11, 1), (2, 4), (None, 3)])
def test_chunks_and_devices_change_nothing(size, devices):
    x = np.random.default_rng(0).normal(size=(22, 3))
    mesh = hf.device_mesh(jax.devices()[:devices])

    def both(w):
        total = chunks.chunked_sum(lambda c: jnp.sin(c @ w).sum(), x, size, mesh)
        return total, chunks.chunked_map(lambda c: c @ w, x, size, mesh)

    w = np.array([1.0, -2.0, 0.5])
    (total, rows), gradient = jax.jit(jax.value_and_grad(both, has_aux=True))(w)
    np.testing.assert_allclose(total, np.sin(x @ w).sum(), rtol=1e-12)
    np.testing.assert_allclose(rows, x @ w, rtol=1e-12)
    np.testing.assert_allclose(gradient, np.cos(x @ w) @ x, rtol=1e-12)


def test_status_keeps_the_first_failure_under_vmap():
    def status(x):
        first = hf.Status.of("diverged", where=x > 1, step=7)
        return first.then(hf.Status.of("not_converged", where=x > 0))

    batch = jax.jit(jax.vmap(status))(jnp.arange(3.0))
    assert list(batch.name) == ["ok", "not_converged", "diverged"]
    assert batch[0] and not batch and batch[2].step == 7
    with pytest.raises(RuntimeError, match="The run failed .diverged at step 7"):
        batch[2].raise_if_failed("The run")


def test_results_print_their_values():
    class Fit(AbstractResult):
        residual: jax.Array
        update: jax.Array
        status: hf.Status

    text = repr(Fit(jnp.asarray(0.25), jnp.zeros(100), hf.Status.of()))
    assert "residual=0.25" in text and "f64[100]" in text and "Status(ok)" in text


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "a.txt"
    files.write_bytes(path, b"old")
    with pytest.raises(OSError, match="full"), files.atomic_path(path) as scratch:
        scratch.write_bytes(b"ne")
        raise OSError("disk full")
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_tensor_files_refuse_other_kinds_newer_versions_and_truncation(tmp_path):
    path = tmp_path / "a.safetensors"
    tensors = {"x": np.arange(6.0).reshape(2, 3).T, "y": jnp.asarray(2, jnp.bfloat16)}
    files.save_tensors(path, tensors, kind="model", version=2, metadata={"a": 1})
    loaded, metadata, version = files.load_tensors(path, kind="model", newest=2)
    np.testing.assert_array_equal(loaded["x"], tensors["x"])
    assert (loaded["y"].shape, loaded["y"].dtype) == ((), jnp.bfloat16)
    assert (metadata, version) == ({"a": 1}, 2)
    with pytest.raises(ValueError, match="holds a model"):
        files.load_tensors(path, kind="controller", newest=2)
    with pytest.raises(ValueError, match="Upgrade"):
        files.load_tensors(path, kind="model", newest=1)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="truncated"):
        files.load_tensors(path, kind="model", newest=2)


def test_checks_name_the_argument():
    with pytest.raises(TypeError, match="V must be a rectangular"):
        checks.as_float("V", [[1], [1, 2]])
    with pytest.raises(ValueError, match=r"data\['y'\] must be finite"):
        checks.check_finite("data", {"x": 1.0, "y": np.array([np.nan])})
    with pytest.raises(ValueError, match="ratio must be finite and positive, but it is 0"):
        checks.check_positive("ratio", 0)
    with pytest.raises(TypeError, match="steps must be an integer"):
        checks.check_count("steps", 1.5)
