"""The flags of each `hierflow gates` command. Their docstrings are the help."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import tyro

_options = dataclasses.dataclass(frozen=True, kw_only=True)
_File = Annotated[Path, tyro.conf.arg(metavar="FILE")]


@_options
class Output:
    json: bool = False
    """Print the result as one JSON object."""


@_options
class Weights(Output):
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


@_options
class Model(Weights):
    encoding: str | None = None
    """The text files' encoding, if it is neither Unicode nor Windows-1252."""
    chat: bool = False
    """Put each prompt through the model's chat template."""


@_options
class Examples(Model):
    max_length: int | None = None
    """Cut longer examples to this many tokens; by default the context, up to 1,024."""
    batch_tokens: int | None = None
    """Tokens computed at once; by default 256, or about eight examples in an ordinary fit."""
    end_token: bool = False
    """End each answer with a stop token. A fit does by default, and eval if the fit did."""
    no_end_token: bool = False
    """Add no stop token."""


@_options
class Experiment(Examples):
    gates: int | None = None
    """The number of gates: by default all on linear layers in an ordinary fit, else 128."""
    sites: tuple[str, ...] = ()
    """Such as attention.value. By default foldable in an ordinary fit, and otherwise residual."""
    select: Literal["saliency", "random"] | None = None
    """How gates are chosen; by default by saliency."""
    box: float | Literal["auto"] | None = None
    """The bound on each log-gate: by default 2 in an ordinary fit, else 0.05; auto tries four."""
    controller: Path | None = None
    """Start from this controller file, in place of the four flags above."""
    calibration: Path | None = None
    """The examples that are observed; by default a disjoint split of the main file."""
    calibration_size: int | None = None
    """How many of them to use; by default the fewest that give D >= 8 k, up to 32."""
    observable: Literal["target", "top-k", "full"] | None = None
    """Which centred logits are observed; by default top-k."""
    top_k: int | None = None
    """Other tokens kept beside the target; by default 32."""
    optimizer: str | None = None
    """The weight step: sgd (the default), adam, muon, or module:function of a learning rate."""
    warm_up: int | None = None
    """Rows whose gradients the optimizer's state sees first; muon then has momentum."""
    eta: float | None = None
    """The size of the weight step; by default 1e-5, or 1e-4 in a field-locked fit."""
    parameters: tuple[str, ...] = ()
    """Move only the weights that match, such as decoder.blocks.5 or '*.feed_forward.*'."""
    ridge: float | None = None
    """The absolute ridge of the projection; by default 1e-4."""
    seed: int = 0
    """The seed of all randomness."""
    overwrite: bool = False
    """Replace what is at --out."""


@_options
class Fit(Experiment):
    """Teach a model examples with gates, or lock the gates to the field of a weight step."""

    examples: _File
    """A JSONL, JSON, CSV or text file; or sample, sample:routing or sample:extraction."""
    out: _File
    """The controller file to write, such as gates.safetensors."""
    steps: int | None = None
    """Steps; by default until validation stops improving, or 5 in a field-locked fit."""
    learning_rate: float | None = None
    """Adam's rate in an ordinary fit; by default 0.05, or less for a deep model or small box."""
    held_out: int = 0
    """Keep this many examples out of the fit, and score them afterwards."""
    validation: Path | None = None
    """Score these examples during the fit, and keep the gates that do best on them."""
    validation_size: int | None = None
    """Or split this many off the examples; by default a fifth of 25 or more. 0 is none."""
    validate_every: int | None = None
    """Steps between two validation scores; by default 10."""
    patience: int | None = None
    """Stop after this many validation scores without a new best."""
    retain: Path | None = None
    """Other text, or `sample`, on which to penalise change. By default it is only reported."""
    retain_weight: float | None = None
    """The weight of that penalty; by default 1. With 0, forgetting is only reported."""
    resume: bool = False
    """Go on from the checkpoint that an interrupted fit left beside --out."""
    field_locked: bool = False
    """Imitate weight steps. The flags from --calibration to --ridge apply only to this."""


@_options
class Eval(Examples):
    """Give the loss, the accuracy and the exact match, with and without a controller."""

    examples: _File
    """Examples that the controller was not fitted on."""
    controller: Path | None = None
    """A controller file."""


@_options
class Diagnose(Experiment):
    """Test whether gates can imitate one weight step, and write a report."""

    support: _File
    """The examples that the weight step learns from, or `sample` for the built-in set."""
    out: Path = Path("runs/diagnose")
    """The run folder."""
    support_size: int = 64
    """The most support examples to use."""
    epsilon: float = 0.1
    """The largest residual that counts as dual, and the one that the gate budget aims for."""
    field: Literal["exact", "measured"] = "exact"
    """Project the step's first-order effect, or its measured one."""
    blocks: tuple[str, ...] = ()
    """Also project the part of the field due to each of these, given as for --parameters."""
    metric: Literal["activation", "identity"] = "activation"
    """How the size of a gate update is measured."""
    method: Literal["auto", "direct", "primal", "dual"] = "auto"
    """The route of the projection."""
    max_steps: int | None = None
    """The budget of each iterative solve."""
    random_gates: int = 2
    """Draws of random gates to compare with. Each costs another projection."""
    secant_steps: int = 10
    """Steps of training that give untrained gates a secant; 0 leaves the secant out."""
    families: tuple[str, ...] = ()
    """The sites whose gate budgets are compared, as for --sites; by default four families."""
    no_budget: bool = False
    """Leave out the gate budget, which costs one backward pass for each observed number."""


@_options
class Generate(Model):
    """Continue prompts, with a controller, with a memory of them, or with neither."""

    prompt: str | None = None
    """The text to continue."""
    prompts: Path | None = None
    """Or a file of them: one to a line in a .txt file, or examples with or without completions."""
    controller: Path | None = None
    """A controller file."""
    memory: Path | None = None
    """Or a folder of controllers, of which each prompt gets the nearest, or none."""
    stop: tuple[str, ...] = ()
    """Texts that end a continuation."""
    batch_size: int = 16
    """The most prompts that are computed together."""
    compare: bool = False
    """Also show the base model's text, from the same seed."""
    max_tokens: int = 40
    """The most new tokens."""
    temperature: float = 0.0
    """Zero takes the likeliest token."""
    top_k: int | None = None
    """Sample among this many likeliest tokens."""
    top_p: float = 1.0
    """Sample among the fewest likeliest tokens with this much probability."""
    seed: int = 0
    """The seed of the sampling."""


@_options
class Compose(Output):
    """Write the weighted sum of controllers, and say what the box clipped."""

    controllers: tyro.conf.Positional[tuple[Path, ...]]
    """Controller files for one model."""
    out: _File
    """The controller file to write."""
    weights: tuple[float, ...] = ()
    """One weight for each; by default ones."""
    box: float | None = None
    """The bound of the result; by default the smallest of theirs."""
    overwrite: bool = False
    """Replace the file at --out."""


@_options
class Inspect(Output):
    """Show what a controller file holds."""

    controller: tyro.conf.Positional[Path]
    """A controller file."""
    model: str | None = None
    """Also check that the controller fits this model."""
    top: int = 10
    """How many of the largest gates to list."""


@_options
class Export(Weights):
    """Write a controller in a form that runs without hierflow."""

    controller: tyro.conf.Positional[Path]
    """A controller file."""
    format: Literal["merged", "peft", "ntkmirror"]
    """A whole model or an (IA)^3 adapter, for gates on linear layers; or ntkmirror's file."""
    out: Path
    """The folder to write, or for ntkmirror the file. It must not exist."""


@_options
class Import(Output):
    """Turn an ntkmirror file into a controller file."""

    file: tyro.conf.Positional[Path]
    """The .pt file."""
    out: _File
    """The controller file to write."""
    model: str | None = None
    """Tie the controller to this model, so that any other refuses it."""
    overwrite: bool = False
    """Replace the file at --out."""


@_options
class MemoryList(Output):
    """Show the controllers in a memory."""

    memory: Path
    """The memory's folder."""


@_options
class MemoryAdd(Weights):
    """Store a controller in a memory, with the examples that it is for."""

    name: tyro.conf.Positional[str]
    """A new name for it."""
    memory: Path
    """The memory's folder, which is made if need be."""
    controller: _File
    """A controller file."""
    examples: _File
    """The examples that it was fitted on, or `sample` for the built-in set."""
    encoding: str | None = None
    """Their encoding, if it is neither Unicode nor Windows-1252."""


@_options
class MemoryRemove(MemoryList):
    """Delete a controller from a memory."""

    name: tyro.conf.Positional[str]
    """Its name."""


# Each command's flags, and the module that runs it.
COMMANDS: dict[str, tuple[type[Output], str]] = {
    "fit": (Fit, "fit"),
    "eval": (Eval, "use"),
    "diagnose": (Diagnose, "diagnose"),
    "generate": (Generate, "use"),
    "compose": (Compose, "files"),
    "inspect": (Inspect, "files"),
    "export": (Export, "files"),
    "import": (Import, "files"),
    "memory add": (MemoryAdd, "files"),
    "memory list": (MemoryList, "files"),
    "memory remove": (MemoryRemove, "files"),
}
