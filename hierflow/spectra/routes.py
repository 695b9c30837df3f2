"""The two ways in which `hessian_spectrum` finds outliers, and its other options."""

from typing import NamedTuple

import equinox as eqx

from .._core.checks import check_count

MAX_NODES = 2**22


class Determinant(eqx.Module):
    """The bordered determinant: a prediction for fresh samples, or after a short training.

    After `T` steps its matrix has about `3 m^2 T + p` rows, for `p` parameters in the head. Each of
    about ten evaluations costs `18 n m^4 T^2`.

    Args:
        nodes: Quasi-random points that stand for the fresh samples of each run.
    """

    nodes: int = eqx.field(static=True, default=2**15)

    def __check_init__(self) -> None:
        if check_count("nodes", self.nodes, 256) > MAX_NODES:
            raise ValueError(f"nodes can be at most {MAX_NODES}, but it is {self.nodes}.")


class Lanczos(eqx.Module):
    """Lanczos on the run's own data matrix: a prediction after any training, or a measurement.

    Args:
        steps: Products with the Hessian at first. Allow about 60, and two more for each outlier.
            They are doubled until every eigenvalue that is reported has converged.
    """

    steps: int = eqx.field(static=True, default=96)

    def __check_init__(self) -> None:
        check_count("steps", self.steps, 8)


Route = Determinant | Lanczos


class Options(NamedTuple):
    """What `hessian_spectrum` was asked for."""

    route: Route | None
    clip: float | None
    max_bytes: float
    leading: int = 1

    @property
    def lanczos_steps(self) -> int:
        """Those of the route, or the default if Lanczos was not asked for by name."""
        return (self.route if isinstance(self.route, Lanczos) else Lanczos()).steps
