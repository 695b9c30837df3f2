"""Bases for a recipe's `Options`, with the flags that several recipes share."""

import dataclasses
from typing import dataclass_transform

from ..models import Teacher
from .plugins import load_teacher


@dataclass_transform(frozen_default=True)
class Options:
    """A subclass is a frozen dataclass. Each field is a flag, and its docstring is the help."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)


class OptimizerOptions(Options):
    """Adds `--optimizer`, for `load_optimizers`."""

    optimizer: tuple[str, ...] = ()
    """A factory f(learning_rate) of your own, as module:function or file.py:function."""


class DataOptions(Options):
    """Adds `--data`, for `load_data`."""

    data: str | None = None
    """A .npz file with x_train, y_train, x_test and y_test. By default scikit-learn's digits."""


class TeacherOptions(Options):
    """Adds `--teacher` and `--k`."""

    teacher: str = "hierarchy"
    """hierarchy, or module:name or file.py:name of a teacher, table or function."""
    k: int = 3
    """How many coordinates the teacher reads, if it is a plain function."""

    def load_teacher(self) -> Teacher:
        """The teacher. The built-in one takes the options `coupling` and `link`, if they exist."""
        settings = {name: x for name, x in vars(self).items() if name in ("coupling", "link")}
        return load_teacher(self.teacher, k=self.k, **settings)
