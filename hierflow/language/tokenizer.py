"""A model's tokenizer and chat template. Their packages are imported on first use."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .hub import import_extra, read_json

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Text to token ids and back. It never pads or truncates, whatever its file asks for.

    Attributes:
        definition: The text of `tokenizer.json`, or `None` for a model that has none.
        chat_template: The model's Jinja template. Without one, turns read `User: ...`.
        special_tokens: Pairs such as `("eos_token", "</s>")`, for the template.
        stop_ids: The tokens that end generation.
    """

    definition: str | None = dataclasses.field(default=None, repr=False)
    chat_template: str | None = dataclasses.field(default=None, repr=False)
    special_tokens: tuple[tuple[str, str], ...] = ()
    stop_ids: tuple[int, ...] = ()

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone, with no start or end token."""
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included."""
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=False)

    @functools.cached_property
    def start_ids(self) -> tuple[int, ...]:
        """What the tokenizer puts before a text, such as Llama's `<s>`."""
        bare, marked = self.encode("a"), list(self._backend.encode("a").ids)
        return tuple(marked[: marked.index(bare[0])]) if bare else ()

    def render(self, messages: Sequence[Mapping[str, str]], *, reply: bool = False) -> str:
        """A chat as the model's template writes it; with `reply`, up to the assistant's words."""
        jinja2 = import_extra("jinja2", "A chat template")
        try:
            return self._template.render(
                messages=list(messages), add_generation_prompt=reply, **dict(self.special_tokens)
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template failed: {error}") from None

    @functools.cached_property
    def _backend(self) -> Any:
        if self.definition is None:
            raise FileNotFoundError(
                "This model has no tokenizer: its folder needs tokenizer.json, or vocab.json and "
                "merges.txt. `logits` works on token ids without one."
            )
        tokenizers = import_extra("tokenizers", "Turning text into tokens")
        try:
            definition = {**json.loads(self.definition), "padding": None, "truncation": None}
            backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
            # From version 1, encoding and decoding belong to a compiled tokenizer.
            return backend.compile() if hasattr(backend, "compile") else backend
        except Exception as error:  # Before version 1, the library raises a bare Exception.
            raise ValueError(f"The model's tokenizer.json cannot be read ({error}).") from None

    @functools.cached_property
    def _template(self) -> Any:
        # A template is code from the model's publisher, so it runs in Jinja's sandbox.
        sandbox = import_extra("jinja2.sandbox", "A chat template")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _refuse_chat
        environment.globals["strftime_now"] = datetime.datetime.now().strftime
        return environment.from_string(self.chat_template or _PLAIN_TEMPLATE)


class ByteTokenizer(Tokenizer):
    """One token for each byte of UTF-8, with no package behind it."""

    start_ids = ()

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(map(int, ids)).decode(errors="replace")


def read_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer of a model folder."""
    settings = read_json(folder / "tokenizer_config.json")
    named = {**read_json(folder / "special_tokens_map.json"), **settings}
    special = {
        name: token["content"] if isinstance(token, dict) else token
        for name in _SPECIAL_TOKENS
        if (token := named.get(name))
    }
    template = _read_text(folder / "chat_template.jinja") or settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    stops: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        ids = read_json(folder / name).get("eos_token_id")
        stops.update([ids] if isinstance(ids, int) else ids or ())
    definition = _read_text(folder / "tokenizer.json") or _byte_pair_definition(folder, settings)
    return Tokenizer(definition, template, tuple(special.items()), tuple(sorted(stops)))


def _byte_pair_definition(folder: Path, settings: Mapping[str, Any]) -> str | None:
    """GPT-2's tokenizer from its older two-file form, whose other users split text otherwise."""
    vocabulary, merges = read_json(folder / "vocab.json"), _read_text(folder / "merges.txt")
    if not vocabulary or merges is None or "GPT2" not in settings.get("tokenizer_class", "GPT2"):
        return None
    added = {vocabulary[text]: text for text in ["<|endoftext|>"] if text in vocabulary}
    added |= {int(i): t["content"] for i, t in settings.get("added_tokens_decoder", {}).items()}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spaced = settings.get("add_prefix_space", False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": spaced, "trim_offsets": True}
    pairs = [line for line in merges.split("\n") if line and not line.startswith("#version")]
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": i, "content": text, "special": True, **flags} for i, text in added.items()
            ],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": pairs},
        }
    )


def _read_text(path: Path) -> str | None:
    return path.read_text(encoding="utf-8-sig") if path.is_file() else None


def _refuse_chat(message: str) -> NoReturn:
    raise ValueError(f"the model's chat template refuses it: {message}")
