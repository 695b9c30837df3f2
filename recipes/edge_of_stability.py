"""Which optimizers train at the edge of stability, and where does Muon sit?

A tanh network trains on the full batch at a constant rate. The margin is that rate over the one at
which the linearised step goes unstable, so it is 1 at the edge for any optimizer.
"""

import dataclasses

DTYPE = "float32"
AT_EDGE = 0.15  # An optimizer is at the edge if its margin settles this close to 1.


@dataclasses.dataclass(frozen=True)
class Options:
    data: str | None = None
    """A .npz file with x_train, y_train, x_test and y_test. By default scikit-learn's digits."""
    examples: int = 200
    """The size of the batch, which is all the data that is used."""
    width: int = 32
    """Of both hidden layers."""
    optimizer: tuple[str, ...] = ()
    """A factory f(learning_rate) of your own, as module:function or file.py:function."""
    rate: float = 0.01
    """The learning rate of your own optimizers."""
    powers: tuple[float, ...] = (1.0, 0.5, 0.25, 0.0)
    """Muon's spectral powers. Power 1 only normalises each matrix."""
    speed: float = 1.0
    """Multiplies every learning rate."""
    steps: int = 900
    """The length of every run. The margin counts as settled in the last two thirds."""
    records: int = 18
    """How many margins are taken along a run."""
    seeds: int = 3
    """Runs of each optimizer, each from its own start."""

    def __post_init__(self) -> None:
        if min(self.speed, self.rate) <= 0 or self.seeds < 2 or not 3 <= self.records <= self.steps:
            raise ValueError("Give positive rates, two seeds or more, and from 3 to steps records.")


QUICK = {"width": 16, "examples": 100, "powers": (0.0,), "steps": 600, "records": 6, "seeds": 2}
