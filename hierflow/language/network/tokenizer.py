"""A model's tokenizer and chat template, as transformers reads them."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from .decoding import generation_settings
from .hub import Source, import_extra, read_json

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_NO_TOKENIZER = (
    "This model has no tokenizer: its folder needs tokenizer.json, or vocab.json and merges.txt. "
    "`logits` works on token ids without one."
)

Messages = Sequence[Mapping[str, object]]


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Text to token ids and back. It never pads or truncates, whatever its file asks for.

    Attributes:
        definition: The tokenizer as JSON, or `None` for a model that has none.
        chat_template: The model's Jinja template. Without one, turns read `User: ...`.
        special_tokens: Pairs such as `("eos_token", "</s>")`, for the template.
        stop_ids: The end tokens that any of the model's files names.
        loaded: What `AutoTokenizer` gave, or the error that using text will raise.
        checkpoint_stops: Those of `stop_ids` at which transformers stops.
        named_templates: Further templates, as `(name, template)`.
    """

    definition: str | None = dataclasses.field(default=None, repr=False)
    chat_template: str | None = dataclasses.field(default=None, repr=False)
    special_tokens: tuple[tuple[str, str], ...] = ()
    stop_ids: tuple[int, ...] = ()
    loaded: object = dataclasses.field(default=None, repr=False, compare=False)
    checkpoint_stops: tuple[int, ...] = ()
    named_templates: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False)

    @property
    def backend(self) -> Any:
        """The tokenizer of transformers that does the work."""
        if self.loaded is None or isinstance(self.loaded, Exception):
            raise self.loaded or FileNotFoundError(_NO_TOKENIZER)
        return self.loaded

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone, with no start or end token."""
        return self.backend.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included."""
        return self.backend.decode([int(i) for i in ids], clean_up_tokenization_spaces=False)

    @functools.cached_property
    def start_ids(self) -> tuple[int, ...]:
        """What the tokenizer puts before a text, such as Llama's `<s>`."""
        bare, marked = self.encode("a"), self.backend.encode("a")
        return tuple(marked[: marked.index(bare[0])]) if bare else ()

    def template_for(self, variables: Mapping[str, Any]) -> str:
        """The template that transformers takes: by name, or `tool_use` if there are tools."""
        named, name = dict(self.named_templates), variables.get("chat_template", "default")
        if "chat_template" not in variables and variables.get("tools") is not None:
            name = "tool_use" if "tool_use" in named else name
        if name == "default" and (self.chat_template or not named):
            return self.chat_template or PLAIN_TEMPLATE
        if name not in named:
            raise ValueError(f"the model has no chat template named {name!r}")
        return named[name]

    def render(self, messages: Messages, *, reply: bool = False, **variables: Any) -> str:
        """A chat as the model's template writes it; with `reply`, up to the assistant's words."""
        return self.apply(messages, variables, tokenize=False, add_generation_prompt=reply)

    def apply(self, messages: Messages, variables: Mapping[str, Any], **options: Any) -> Any:
        """`apply_chat_template`, which runs the publisher's template in Jinja's sandbox."""
        backend, jinja2 = self.backend, import_extra("jinja2", "A chat template")
        options = {**variables, **options, "chat_template": self.template_for(variables)}
        try:
            return backend.apply_chat_template(list(messages), **options)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template failed: {error}") from None


class ByteTokenizer(Tokenizer):
    """One token for each byte of UTF-8. Only chats need a package behind it."""

    start_ids = ()

    @functools.cached_property
    def backend(self) -> Any:
        transformers, tokenizers = _transformers(), import_extra("tokenizers", "A chat")
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        model = tokenizers.models.BPE(vocabulary, [], byte_fallback=True)
        return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model))

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(map(int, ids)).decode(errors="replace")


def read_tokenizer(source: Source) -> Tokenizer:
    """The tokenizer among a model's files.

    A model works on token ids without one, so a failure is raised only when text is used.
    """
    folder = source.folder
    honoured = _end_tokens(generation_settings(folder))
    stops = _end_tokens(read_json(folder / "config.json")) + honoured
    without = Tokenizer(stop_ids=tuple(dict.fromkeys(stops)), checkpoint_stops=honoured)
    if not any((folder / name).is_file() for name in _VOCABULARIES):
        return without
    try:
        # Transformers corrects the tokenizers of some models by their name on the hub.
        loaded = _transformers().AutoTokenizer.from_pretrained(
            source.name, revision=source.revision, local_files_only=True, trust_remote_code=False
        )
        definition = loaded.backend_tokenizer.to_str()
    except ImportError as error:
        return dataclasses.replace(without, loaded=error)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        failure = ValueError(f"The tokenizer in {folder} cannot be read ({error}).")
        return dataclasses.replace(without, loaded=failure)
    templates = loaded.chat_template
    templates = dict(templates) if isinstance(templates, dict) else {"default": templates}
    # A class adds its default end token if the files lack it, but the model never learned that.
    files = ("tokenizer_config.json", "special_tokens_map.json")
    is_named = any(read_json(folder / name).get("eos_token") for name in files)
    if loaded.eos_token_id is not None and (is_named or loaded.eos_token_id < loaded.vocab_size):
        stops = (loaded.eos_token_id, *stops)
    default, special = templates.pop("default", None), tuple(loaded.special_tokens_map.items())
    stops, named = tuple(dict.fromkeys(stops)), tuple(templates.items())
    return Tokenizer(definition, default, special, stops, loaded, honoured, named)


def _end_tokens(settings: Mapping[str, Any]) -> tuple[int, ...]:
    ids = settings.get("eos_token_id")
    return (ids,) if isinstance(ids, int) else tuple(ids or ())


def _transformers() -> ModuleType:
    """The package, without its remarks on import, such as that PyTorch is absent."""

    def keep(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("transformers")
    logger.addFilter(keep)
    try:
        return import_extra("transformers", "Turning text into tokens")
    finally:
        logger.removeFilter(keep)
