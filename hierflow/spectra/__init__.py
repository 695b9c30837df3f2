"""Hessian spectra: the predicted block-Wishart bulk and its outliers, and their measurement.

`along_training.hessian_spectrum` replays a run (`samples`, `history`, `classes`), takes the Hessian
block `T` of each sample (`blocks`), and hands them to one of two folders.

Where to find each formula in `theory`:

- `equation`: `K(S) = z I` and Newton's method. `upper_plane` solves it above the real axis, which
  gives the `density`. `real_axis` solves it outside the bulk, which gives the edges and `gaps`.
- `determinant`: the matrix `M(x)` whose roots are the outliers. `schur` sums it over the samples,
  and `outlier_search` finds the roots.
- `single_samples`: the end of a spectrum whose blocks are unbounded.
- `transitions` and `outlier_ratios`: the ratio or the step at which an outlier detaches.
- `bulk`, `one_state` and `one_run` put these together for given blocks, a student, and a run.

And in `measured`:

- `operators`: products with the Hessian, each held as a `traced` program. `eigenvalues` and
  `density`: Lanczos on them, with a basis (`krylov`) or without (`three_term`).
- `stability`: the sharpness, and the margin of the linearised step.
"""

from .agreement import Agreement, agreement
from .along_training import hessian_spectrum
from .blocks import Blocks, hessian_blocks
from .measured.density import LanczosDensity, lanczos_density
from .measured.diagonalised import Measurement, measure
from .measured.eigenvalues import Eigenpairs, eigenpairs
from .measured.operators import (
    gauss_newton,
    hessian,
    orthogonal_hessian,
    residual_curvature,
    weight_hessian,
)
from .measured.stability import Sharpness, StabilityMargin
from .request import Determinant, Lanczos
from .spectrum import Spectrum
from .theory.bulk import BlockWishart, Edges
from .theory.density import BulkSolution
from .theory.one_state import Prediction, predict, predict_from_loss
from .theory.outliers import Outliers
from .theory.single_samples import Spikes
from .theory.transition_results import Detachment, Region
from .theory.transitions import critical_ratio, critical_step, outlier_region

__all__ = [
    "Agreement",
    "BlockWishart",
    "Blocks",
    "BulkSolution",
    "Detachment",
    "Determinant",
    "Edges",
    "Eigenpairs",
    "Lanczos",
    "LanczosDensity",
    "Measurement",
    "Outliers",
    "Prediction",
    "Region",
    "Sharpness",
    "Spectrum",
    "Spikes",
    "StabilityMargin",
    "agreement",
    "critical_ratio",
    "critical_step",
    "eigenpairs",
    "gauss_newton",
    "hessian",
    "hessian_blocks",
    "hessian_spectrum",
    "lanczos_density",
    "measure",
    "orthogonal_hessian",
    "outlier_region",
    "predict",
    "predict_from_loss",
    "residual_curvature",
    "weight_hessian",
]
