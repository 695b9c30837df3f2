"""The places in a decoder where gates can act, and the ways to name a set of them."""

import fnmatch
from collections.abc import Iterable
from typing import cast

from .config import DecoderConfig

Site = int | str
Sites = Site | Iterable[Site]

HEAD_INPUT = "head.input"

PRESETS = {
    "residual": ("[0-9]", "[0-9][0-9]", "[0-9][0-9][0-9]"),
    "foldable": ("attention.output", "feed_forward.down"),
}


def layer_sites(config: DecoderConfig) -> dict[Site, int]:
    """Both sides of every linear layer in the blocks, with their channel counts."""
    width, hidden, size = config.width, cast(int, config.hidden_size), cast(int, config.head_size)
    queries, shared = config.heads * size, cast(int, config.key_value_heads) * size
    shapes = {
        "attention.query": (width, queries),
        "attention.key": (width, shared),
        "attention.value": (width, shared),
        "attention.output": (queries, width),
        **({"feed_forward.gate": (width, hidden)} if config.family == "llama" else {}),
        "feed_forward.up": (width, hidden),
        "feed_forward.down": (hidden, width),
    }
    return {
        f"{block}.{layer}{side}": channels
        for block in range(config.blocks)
        for layer, shape in shapes.items()
        for side, channels in zip((".input", ""), shape)
    }


def split_site(site: Site) -> tuple[int, str, bool]:
    """A site's block, its linear layer, and whether it is that layer's input."""
    block, _, layer = str(site).removesuffix(".input").partition(".")
    return int(block), layer, str(site).endswith(".input")


def stream_sites(config: DecoderConfig) -> dict[Site, int]:
    """The input and the output of each block, which lie on the residual stream."""
    return {site: config.width for i in range(config.blocks) for site in (f"{i}.input", i)}


def all_sites(config: DecoderConfig) -> dict[Site, int]:
    """Every site, with its channel count."""
    return stream_sites(config) | layer_sites(config) | {HEAD_INPUT: config.width}


def find_sites(config: DecoderConfig, wanted: Sites) -> dict[Site, int]:
    """`LanguageModel.sites`. An entry that matches nothing is an error."""
    widths, chosen = all_sites(config), set()
    for entry in [wanted] if isinstance(wanted, int | str) else wanted:
        patterns = PRESETS.get(str(entry), (str(entry),))
        found = {site for site in widths if any(_matches(site, own) for own in patterns)}
        if not found:
            raise no_such_site(config, entry)
        chosen |= found
    return {site: channels for site, channels in widths.items() if site in chosen}


def no_such_site(config: DecoderConfig, site: Site) -> ValueError:
    """The error for a name that is no site, which lists those that are."""
    last = config.blocks - 1
    layers = ", ".join(dict.fromkeys(split_site(own)[1] for own in layer_sites(config)))
    return ValueError(
        f"The model has no site {site!r}. Its sites are the block outputs 0 to {last}, the block "
        f"inputs '0.input' to '{last}.input', each block's linear layers ({layers}) as in "
        f"'0.feed_forward.up' or '0.feed_forward.up.input', and {HEAD_INPUT!r}. The presets are "
        f"{' and '.join(map(repr, PRESETS))}."
    )


def _matches(site: Site, pattern: str) -> bool:
    block, _, rest = str(site).partition(".")
    return fnmatch.fnmatchcase(str(site), pattern) or (
        block.isdigit() and bool(rest) and fnmatch.fnmatchcase(rest, pattern)
    )
