import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from hierflow._core.gaussian import normals
from hierflow.task.gaussian.matrix import LazyMatrix

N, D, HEIGHT, QUERIES = 9, 7, 2, 24
right, left = jax.jit(LazyMatrix.right), jax.jit(LazyMatrix.left)


def awkward(rng, past, size):
    """New, zero, repeated, dependent, nearly dependent or badly scaled rows."""
    new = rng.normal(size=(HEIGHT, size))
    old = past[rng.integers(len(past))] if past else new
    kinds = [new, 0 * new, old, new[[0, 0]], old[::-1] - 3 * old, old + 1e-6 * new, 1e-12 * new]
    return (kinds + [np.eye(size)[rng.integers(size, size=HEIGHT)]])[rng.integers(8)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_lazy_matrix_is_one_linear_map_and_its_transpose_the_adjoint(dtype):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        matrix = LazyMatrix.empty(jax.random.key(seed), (N, D), QUERIES, HEIGHT, dtype)
        asked, answers = {right: [], left: []}, {right: [], left: []}
        for _ in range(QUERIES - 6):
            side, size = ((right, D), (left, N))[rng.integers(2)]
            asked[side].append(awkward(rng, asked[side], size).astype(dtype))
            product, matrix = side(matrix, asked[side][-1])
            answers[side].append(product)
        # Asking for every column fills the basis, and shows the matrix that was there all along.
        columns = []
        for block in np.eye(D + 1, D, dtype=dtype).reshape(-1, HEIGHT, D):
            product, matrix = right(matrix, block)
            columns.append(product)
        whole = np.concatenate(columns)[:D].T
        asked[left].append(rng.normal(size=(HEIGHT, N)).astype(dtype))
        answers[left].append(left(matrix, asked[left][-1])[0])
        for side, entries in ((right, whole.T), (left, whole)):
            for query, answer in zip(asked[side], answers[side]):
                slack = 300 * np.finfo(dtype).eps * np.abs(query).max()
                np.testing.assert_allclose(answer, query @ entries, rtol=0, atol=slack)


def test_entries_are_independent_standard_normals_whatever_decides_the_queries():
    def whole(key):
        matrix = LazyMatrix.empty(key, (5, 4), 2, 1, jnp.float64)
        image, matrix = matrix.right(jnp.ones((1, 4)))
        back, matrix = matrix.left(jnp.tanh(image))
        return matrix.right(back**2)[1].grown(1, 4).right(jnp.eye(4))[0].ravel()

    entries = np.asarray(jax.jit(jax.vmap(whole))(jax.random.split(jax.random.key(0), 4000)))
    np.testing.assert_allclose(entries.T @ entries / 4000, np.eye(20), atol=0.08)
    assert stats.kstest(entries.ravel(), "norm").pvalue > 0.01


def test_a_query_without_room_gives_nan():
    matrix = LazyMatrix.empty(jax.random.key(0), (N, D), 1, HEIGHT, jnp.float64)
    first, matrix = right(matrix, np.eye(HEIGHT, D))
    assert np.isfinite(first).all() and np.isnan(right(matrix, np.eye(HEIGHT, D, 3))[0]).all()


def test_the_fused_normals_are_those_of_jax():
    for key in (jax.random.key(3), jax.random.PRNGKey(4), jax.random.key(5, impl="rbg")):
        wanted = jax.random.normal(key, (7, 3000), jnp.float32)
        np.testing.assert_allclose(normals(key, (7, 3000), jnp.float64), wanted, atol=1e-6)


def test_the_basis_stays_orthogonal_under_queries_at_the_level_of_rounding():
    # Such queries come from a run that has converged.
    def ask(carry, key):
        matrix, query = carry
        mixing_key, noise_key = jax.random.split(key)
        query += 0.1 * jax.random.normal(mixing_key, (3, 3), "float32") @ query
        query += 1e-7 * jax.random.normal(noise_key, (1, 300), "float32")
        return (matrix.right(query)[1], query), None

    matrix = LazyMatrix.empty(jax.random.key(0), (4, 300), 90, 3, "float32")
    start = jax.random.normal(jax.random.key(1), (3, 300), "float32")
    (matrix, _), _ = jax.lax.scan(ask, (matrix, start), jax.random.split(jax.random.key(2), 90))
    products = matrix.columns.basis.matrix @ matrix.columns.basis.matrix.T
    np.testing.assert_allclose(products, np.diag(np.diag(products).round()), atol=4e-6)
