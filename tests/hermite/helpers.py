import json
from pathlib import Path

import jax
import numpy as np

import hierflow as hf


def reference(k):
    """Values from exact rational algebra, with their student and teacher."""
    data = json.loads((Path(__file__).parents[1] / "data" / f"hermite_k{k}.json").read_text())
    return data, hf.ThreeLayer(**data["student"]), hf.ThreeLayer(**data["teacher"])


def random_model(seed, dimension, widths, scale=0.5, **options):
    (m1, m2), normal = widths, np.random.default_rng(seed).normal
    shapes = [(m1, dimension), m1, (m2, dimension), (m2, m1), m2, (), m1, m2]
    fields = [scale * normal(size=shape) for shape in shapes]
    fields[0], fields[2] = (rows * min(1, (3 / dimension) ** 0.5) for rows in fields[:3:2])
    fields[2] = None if options.get("tied") else fields[2]
    return hf.ThreeLayer(*fields, **options)


def grid_risk(model, teacher, nodes=5):
    """The risk straight from its definition."""
    points, weights = hf.hermite.gauss_hermite(model.dimension, nodes)
    return weights @ (jax.vmap(model)(points) - jax.vmap(teacher)(points)) ** 2 / 2


def assert_trees_close(left, right, **tolerances):
    for a, b in zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True):
        np.testing.assert_allclose(a, b, **tolerances)
