"""The flags that several `hierflow gates` commands share. Their docstrings are the help."""

import dataclasses
import functools
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, Self, dataclass_transform

import docstring_parser
import jax
import tyro
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from ... import control, language, runner
from ..._core.display import printable
from ...control.duality.solvers import Solver
from ...language.gating.locks import claimed
from ...runner.devices import computing_on, find_devices
from ...runner.store.values import plain, to_json
from ..cache import keeping_compiled_programs
from .console import Console

File = Annotated[Path, tyro.conf.arg(metavar="FILE")]
Outcome = tuple[dict[str, Any], str]
"""A command's result, and the same as text."""

# In Python these options also take functions, arrays or objects, which no flag can give.
_LISTS = ("sites", "families", "parameters", "blocks", "stop")
_NARROWED: dict[str, Any] = {"ridge": float, **dict.fromkeys(_LISTS, tuple[str, ...])}


def flags_of(owner: Any, *names: str, **renamed: str) -> Any:
    """A base class with a flag for each of these fields of a library's option object.

    The library alone declares the type, the default, the help and the check. A flag that is not
    given is `None`, and `Command.given(owner)` has the others. A keyword gives a flag another name.
    """
    helps = {own.arg_name: own.description for own in docstring_parser.parse(owner.__doc__).params}
    declared, made = {field.name: field for field in dataclasses.fields(owner)}, []
    for flag, name in {**dict(zip(names, names)), **renamed}.items():
        kind, usual = _NARROWED.get(name, declared[name].type), declared[name].default
        text = " ".join(str(helps[name]).replace("`", "").split())
        shown = tyro.conf.arg(help=text, help_behavior_hint=f"(default: {usual})")
        metadata = {"owner": owner, "name": name, "usual": usual}
        field = dataclasses.field(default=False if kind is bool else None, metadata=metadata)
        made.append((flag, Annotated[kind if kind is bool else kind | None, shown], field))
    return dataclasses.make_dataclass(owner.__name__, made, kw_only=True)


@dataclass_transform(kw_only_default=True)
class Flags:
    """Each subclass is a dataclass, whose fields are flags."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, kw_only=True)


class Command(Flags):
    json: bool = False
    """Print the result as one JSON object."""

    @classmethod
    def parse(cls, flags: list[str], name: str, summary: str) -> Self:
        config = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
        program = f"hierflow gates {name}"
        return tyro.cli(cls, args=flags, prog=program, description=summary, config=config)

    def run(self, console: Console) -> Outcome:
        raise NotImplementedError

    def execute(self) -> None:
        """Run, and print the result as text or JSON."""
        console, encoding = Console(), sys.stdout.encoding or "utf-8"
        with console.held:
            with console.working():
                result, text = self.run(console)
            if self.json:
                whole = plain({**result, "notes": console.notes}, "The result")
                text = to_json(whole).decode().rstrip()
            print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
            for file in console.obsolete:
                file.unlink(missing_ok=True)

    def given(self, owner: type) -> dict[str, Any]:
        """The fields of `owner` that flags set. The others keep the library's defaults."""
        own = [field for field in dataclasses.fields(self) if field.metadata.get("owner") is owner]
        values = {field.metadata["name"]: getattr(self, field.name) for field in own}
        return {name: value for name, value in values.items() if value not in (None, ())}

    def refuse_both(self, first: str, second: str) -> None:
        """Refuse two flags that exclude each other."""
        if self.is_given(first) and self.is_given(second):
            raise ValueError(f"Give --{first} or --{second}, not both.".replace("_", "-"))

    def is_given(self, flag: str) -> bool:
        return getattr(self, flag) is not None and getattr(self, flag) is not False


class Writer(Command):
    out: File
    """The controller file to write, such as gates.safetensors."""
    overwrite: bool = False
    """Replace what is at --out."""

    def claim_out(self, console: Console, may_exist: bool = False) -> None:
        """Keep other commands from writing the file, and fail before the work, not after it."""
        if self.out.is_dir():
            raise IsADirectoryError(f"--out must name a file, but {self.out} is a folder.")
        console.held.enter_context(claimed(self.out))
        if self.out.exists() and not (self.overwrite or may_exist):
            raise FileExistsError(f"{self.out} exists. Give another --out, or --overwrite.")


class Weights(Command):
    model: str
    """A name on the Hugging Face Hub, or a folder."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    ignore: tuple[str, ...] = ()
    """Options of config.json that you know to have no effect on the logits."""
    dtype: Literal["float32", "float64", "bfloat16"] = "float32"
    """The precision. With bfloat16 the matrices take half the memory, and the rest is float32."""
    platform: Literal["cpu", "gpu", "tpu"] | None = None
    """The hardware; by default the best that JAX finds. A missing one is an error."""
    no_cache: bool = False
    """Do not keep compiled programs in the user's cache folder."""

    @property
    def precision(self) -> str:
        """The type that is computed in."""
        return "float64" if self.dtype == "float64" else "float32"

    def execute(self) -> None:
        devices = find_devices(self.platform, None)
        with keeping_compiled_programs(not self.no_cache), computing_on(devices, self.precision):
            super().execute()

    def load(self, path: Path | None) -> tuple[language.LanguageModel, Any]:
        """The model, and any controller. The small file comes first, so that it can fail first."""
        gates = control.Controller.load(path) if path else None
        options: dict = {"revision": self.revision, "dtype": self.dtype, "ignore": self.ignore}
        return language.load(self.model, **options), gates


class Reader(Weights):
    encoding: str | None = None
    """The text files' encoding, if it is neither Unicode nor Windows-1252."""

    def read(self, path: Path) -> list[language.Example]:
        """The examples that a flag names."""
        name, *task = str(path).split(":", 1)
        if name == "sample" and not path.is_file():
            return language.sample_examples(*task)
        return language.read_examples(path, encoding=self.encoding)


_Packing: Any = flags_of(language.Packing, "max_length", "batch_tokens", "chat")


class Packer(_Packing, Reader):
    end_token: bool = False
    """End each answer with a stop token. A fit does by default, and eval if the fit did."""
    no_end_token: bool = False
    """Add no stop token."""

    def packing(self) -> dict[str, Any]:
        """The fields of a `Packing` that the flags set."""
        self.refuse_both("end_token", "no_end_token")
        is_chosen = self.end_token or self.no_end_token
        return self.given(language.Packing) | ({"end_token": self.end_token} if is_chosen else {})


_Observed: Any = flags_of(language.Calibration, calibration_size="size")
_Logits: Any = flags_of(language.LogitObservable, "top_k")
_Support: Any = flags_of(language.Support, "warm_up")
_Step: Any = flags_of(control.WeightStep, "eta", "parameters")
_Ridge: Any = flags_of(Solver, "ridge")


class Duality(_Ridge, _Step, _Support, _Logits, _Observed, Flags):
    """The flags of a weight step and of what observes it."""

    calibration: Path | None = None
    """The examples that are observed; by default a disjoint split of the main file."""
    observable: Literal["target", "top-k", "full"] | None = None
    """Which centred logits are observed; by default top-k."""
    optimizer: str | None = None
    """The weight step: sgd (the default), adam, muon, or module:function of a learning rate."""


_Gates: Any = flags_of(language.Gates, "sites", "select", "box", gates="count")


class Experiment(Duality, _Gates, Packer):
    controller: Path | None = None
    """Start from this controller file, in place of --gates, --sites, --select and --box."""
    seed: int = 0
    """The seed of all randomness."""

    @functools.cached_property
    def start(self) -> tuple[language.LanguageModel, Any]:
        """The model, and the controller to start from or the way to choose one. Loading is slow,
        so a command checks its other flags first."""
        for flag in ("gates", "sites", "select", "box"):
            self.refuse_both("controller", flag)
        model, controller = self.load(self.controller)
        return model, controller or language.Gates(**self.given(language.Gates))

    def duality(self, examples: list, mesh: Mesh | None = None, **usual: Any) -> dict[str, Any]:
        """The support, calibration and packing. `usual` are defaults for the support."""
        optimizer = self.optimizer or "sgd"
        rule = runner.load_optimizer(optimizer)[1](1.0) if ":" in optimizer else optimizer
        step = usual | self.given(language.Support) | self.given(control.WeightStep)
        kind = (self.observable or "top-k").replace("-", "_")
        logits = language.LogitObservable(kind, **self.given(language.LogitObservable))
        observed = self.read(self.calibration) if self.calibration else None
        probe = self.given(language.Calibration) | self.given(control.Probe)
        return {
            "support": language.Support(examples, rule, **step),
            "calibration": language.Calibration(observed, logits, mesh=mesh, **probe),
            "packing": language.Packing(**self.packing()),
        }


def key_of(seed: int) -> PRNGKeyArray:
    """The key of `--seed`."""
    if not 0 <= seed < 2**32:
        raise ValueError(f"--seed must be from 0 to 2^32 - 1, but it is {seed}.")
    return jax.random.key(seed)
