"""Inner products of quartic models by Hermite order, at a cost linear in the dimension.

Each part of `f` is written in terms of the rows of `W`, so only their inner products are needed.
With `e_i = |V_i|^2 + b_i^2 - 1`, second-layer unit `j` has the mean `mu_j = c_j + (A e)_j`, the
linear part `l_j = U_j + 2 sum_i A_ji b_i V_i` and the quadratic part `M_j = V^T diag(A_j) V`.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.checks import HIGHEST
from ..models import ThreeLayer
from .expansion import expand
from .indexing import basis

_einsum = functools.partial(jnp.einsum, precision=HIGHEST)


class _Parts(NamedTuple):
    """`f0`, `f1 = first @ W`, `f2 = W^T second W`, and `l = linear @ W`."""

    constant: Float[Array, ""]
    first: Float[Array, " m"]
    second: Float[Array, "m m"]
    linear: Float[Array, "m2 m"]


def _parts(model: ThreeLayer) -> _Parts:
    W, (m1, m2), beta = model.W, model.widths, model.beta
    m, gram = len(W), _einsum("ad,bd->ab", W, W)
    # Zeros for the rows of U let every sum run over all rows of W.
    A = jnp.pad(model.A, ((0, 0), (0, m - m1)))
    b, alpha = jnp.pad(model.b, (0, m - m1)), jnp.pad(model.alpha, (0, m - m1))

    e = jnp.diag(gram) + b * b - 1
    mu = model.c + (A * e).sum(1)
    linear = 2 * A * b + jnp.eye(m2, m, m - m2, dtype=W.dtype)
    on_rows = _einsum("ja,ab->jb", linear, gram)
    coupling = _einsum("j,ja,jb->ab", beta, A, A)

    constant = model.a0 + (alpha * e).sum() + 2 * (coupling * gram * gram).sum()
    constant += (beta * (mu * mu + (on_rows * linear).sum(1) - 1)).sum()
    first = 2 * alpha * b + (beta[:, None] * (2 * mu[:, None] * linear + 4 * A * on_rows)).sum(0)
    second = jnp.diag(alpha + 2 * ((beta * mu)[:, None] * A).sum(0)) + 4 * coupling * gram
    second += _einsum("j,ja,jb->ab", beta, linear, linear)
    return _Parts(constant, first, second, linear)


def inner_products(left: ThreeLayer, right: ThreeLayer) -> Float[Array, " 5"]:
    """`E[f f']` by order. The cost is of order `m^2 d + m^4`."""
    p, q = _parts(left), _parts(right)
    cross = _einsum("ad,bd->ab", left.W, right.W)
    m1, n1 = left.widths[0], right.widths[0]
    G, betas = cross[:m1, :n1], left.beta[:, None] * right.beta

    traces = _einsum("ia,ab,jb->ij", left.A, G * G, right.A)  # tr(M_i M'_j)
    aligned = _einsum("ia,ab,jb->ij", p.linear, cross, q.linear)  # l_i . l'_j
    left_on_right = _einsum("ia,ab->ib", p.linear, cross[:, :n1])  # l_i . V'_b
    right_on_left = _einsum("jb,ab->ja", q.linear, cross[:m1])  # l'_j . V_a
    left_half = _einsum("i,ia,ib->ab", left.beta, left.A, left_on_right)
    right_half = _einsum("j,ja,jb->ab", right.beta, right_on_left, right.A)
    sandwich = _einsum("ab,jb,cb->jac", G, right.A, G)  # V M'_j V^T
    coupling = _einsum("i,ia,ic->ac", left.beta, left.A, left.A)

    quartic = _einsum("j,ac,jac->", right.beta, coupling, sandwich * sandwich)
    return jnp.stack(
        [
            p.constant * q.constant,
            _einsum("a,ab,b->", p.first, cross, q.first),
            2
            * (_einsum("ab,bc->ac", p.second, cross) * _einsum("ab,bc->ac", cross, q.second)).sum(),
            8 * (betas * aligned * traces).sum() + 16 * (left_half * G * right_half).sum(),
            8 * (betas * traces * traces).sum() + 16 * quartic,
        ]
    )


def coefficients_within(model: ThreeLayer, overlap: Float[Array, "m k"]) -> Float[Array, " terms"]:
    """The coefficients of `f` in `k` orthonormal coordinates, on which `W` has this overlap."""
    k, parts = overlap.shape[1], _parts(model)
    second = _einsum("ab,ak,bl->kl", parts.second, overlap, overlap)[np.triu_indices(k)]
    counts = (2 / basis(k).factorials[basis(k).sector(2)]).astype(overlap.dtype)
    # Orders three and four hold no trace over the other coordinates, so those can be dropped.
    high = expand(ThreeLayer.from_parts(overlap, model.head))[basis(k).sector(3).start :]
    first = _einsum("a,ak->k", parts.first, overlap)
    return jnp.concatenate([parts.constant[None], first, counts * second, high])
