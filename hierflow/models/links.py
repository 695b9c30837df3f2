"""Links: the elementwise nonlinearity of each hidden layer."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jaxtyping import Array

Link = Callable[[Array], Array]
Links = Link | Sequence[Link]


def he2(h: Array) -> Array:
    """The Hermite polynomial `h^2 - 1`, the link for which the theory is exact algebra."""
    return h * h - 1


def saturating(h: Array) -> Array:
    """`(2 tanh(h/2))^2 - 1`: close to `he2` near zero, and bounded by 3."""
    return he2(2 * jnp.tanh(h / 2))


def link_pair(links: Links) -> tuple[Link, Link]:
    """The first and the second layer's link, from one function or a pair."""
    pair = tuple(links) if isinstance(links, tuple | list) else (links, links)
    if len(pair) != 2 or not (callable(pair[0]) and callable(pair[1])):
        raise TypeError(
            "links must be an elementwise function, such as hf.models.saturating, or a pair of "
            f"them, but it is {links!r}."
        )
    return pair[0], pair[1]


def apply_link(link: Link, h: Array) -> Array:
    """`link(h)`, refusing a function that would broadcast into a wrong model."""
    out = link(h)
    if jnp.shape(out) != h.shape:
        raise ValueError(
            f"A link must act elementwise, but {link!r} turned shape {h.shape} into "
            f"{jnp.shape(out)}."
        )
    return out
