"""Layouts, labels and scalings on Equinox and Flax models."""

import equinox as eqx
import flax.linen as linen
import jax
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.optim import Axes
from tests.frameworks import nnx
from tests.optim.helpers import distance, normal, reference, with_values

KEY = jax.random.key(0)


def filled(build):
    """A model's parameters as random numbers, without compiling its initialisers."""
    seeds = iter(range(100))
    fill = lambda x: normal(*x.shape, seed=next(seeds)) if hasattr(x, "shape") else None
    return jax.tree.map(fill, eqx.filter_eval_shape(build))


def direction(params, **options):
    optimizer = hf.optim.scale_by_spectral_power(**options)
    return jax.jit(optimizer.update)(params, optimizer.init(params))[0]


def rules(capsys, params, **options):
    """The printed table, as a dict from each path to its other cells."""
    hf.optim.describe(hf.muon(0.1, **options), params)
    lines = [line.split("  ") for line in capsys.readouterr().out.splitlines()[1:]]
    return {cells[0]: [cell.strip() for cell in cells[1:] if cell] for cells in lines}


def test_higher_ranks_are_refused_until_a_layout_describes_them():
    with pytest.raises(ValueError, match=r"'kernel' has shape \(3, 3, 2, 4\).*layout="):
        hf.muon(0.1).init({"kernel": normal(3, 3, 2, 4)})
    for preset in ("equinox", "flax"):
        with pytest.raises(ValueError, match="does not guess"):
            hf.muon(0.1, layout=preset).init({"kernel": normal(3, 2, 4)})


def test_convolution_stacked_and_attention_kernels_are_reshaped_as_told():
    params = {"conv": normal(3, 2, 2, 9), "stack": normal(9, 3, 12), "attention": normal(9, 3, 4)}
    layout = {"conv": Axes((0, 1, 2), -1), "stack": Axes(2, 0), "attention": Axes(0, (1, 2))}
    found = direction(params, power=0.2, layout=layout)
    for name, sides in {"conv": (12, 9), "attention": (9, 12)}.items():
        wanted = reference(params[name].reshape(sides), 0.2)
        assert distance(np.reshape(found[name], sides), wanted) < 1e-13
    wanted = reference(params["stack"].swapaxes(0, 1), 0.2)
    assert distance(np.swapaxes(found["stack"], 0, 1), wanted) < 1e-13


@pytest.mark.parametrize(
    "layout, message",
    [
        ({"w": Axes(0, 3)}, "must exist and be distinct"),
        ({"w": Axes((0, 1), -2)}, "must exist and be distinct"),
        ({"weight": Axes(0, 1)}, "layout names 'weight'"),
        ({"w": (0, 1)}, "layout must be"),
    ],
)
def test_bad_layouts_are_named(layout, message):
    with pytest.raises(ValueError, match=message):
        hf.muon(0.1, layout=layout).init({"w": normal(2, 3, 4)})


def test_the_equinox_preset_reads_layer_types_not_ranks(capsys):
    stack = lambda build: eqx.filter_vmap(build)(jax.random.split(KEY, 5))
    params = filled(
        lambda: {
            "conv": eqx.nn.Conv2d(2, 4, 3, key=KEY),
            "up": eqx.nn.ConvTranspose1d(2, 4, 3, key=KEY),
            "stack": stack(lambda key: eqx.nn.Linear(3, 6, key=key)),
            "norm": eqx.nn.LayerNorm((3, 4)),
            "table": eqx.nn.Embedding(7, 3, key=KEY),
            "cell": eqx.nn.GRUCell(2, 3, key=KEY),
        }
    )
    table = rules(capsys, params, layout="equinox")
    assert {path: cells[1] for path, cells in table.items() if "matri" in cells[1]} == {
        "conv.weight": "matrix, 18 in, 4 out",
        "up.weight": "matrix, 6 in, 4 out",
        "stack.weight": "5 matrices, 3 in, 6 out",
        "table.weight": "matrix, 7 in, 3 out",
        "cell.weight_ih": "matrix, 2 in, 9 out",
        "cell.weight_hh": "matrix, 3 in, 9 out",
    }
    assert table["conv.bias"] == ["float64[4, 1, 1]", "gradient descent", "-", "1"]


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(6, (3,), use_bias=False, name="conv")(x)
        x = linen.MultiHeadDotProductAttention(2, qkv_features=4, name="attention")(x)
        return linen.Dense(5, name="dense")(x)


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(4, 6, (3,), rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 6, 4, rngs=rngs)
        self.dense = nnx.Linear(6, 5, rngs=rngs)


@pytest.mark.parametrize(
    "build",
    [lambda: Linen().init(KEY, np.ones((8, 4)))["params"], lambda: nnx.state(Nnx(), nnx.Param)],
)
def test_the_flax_preset_covers_linen_and_nnx(capsys, build):
    table = rules(capsys, filled(build), layout="flax")
    heads = {f"attention.{n}.kernel": "matrix, 6 in, 4 out" for n in ("query", "key", "value")}
    assert {path: cells[1] for path, cells in table.items() if "matri" in cells[1]} == {
        "conv.kernel": "matrix, 12 in, 6 out",
        "attention.out.kernel": "matrix, 4 in, 6 out",
        "dense.kernel": "matrix, 6 in, 5 out",
        **heads,
    }


def test_the_flax_preset_does_not_take_stacked_layers_for_a_convolution(capsys):
    params = {"layers": {"kernel": normal(5, 3, 4), "bias": normal(5, 4)}}
    with pytest.raises(ValueError, match="does not guess"):
        hf.muon(0.1, layout="flax").init(params)
    table = rules(capsys, params, layout={"*": "flax", "*.kernel": Axes(-2, -1)})
    assert table["layers.kernel"][1] == "5 matrices, 3 in, 4 out"
    assert table["layers.bias"][1] == "gradient descent"


def test_it_trains_inside_an_nnx_optimizer():
    model = nnx.Linear(3, 4, kernel_init=lambda *_: normal(3, 4), rngs=nnx.Rngs(0))
    muon = hf.muon(0.1, momentum=0.9, layout="flax", powers={"kernel": 0.5})
    nnx.Optimizer(model, muon, wrt=nnx.Param).update(model, nnx.state(model, nnx.Param))
    assert distance(model.kernel[...], normal(3, 4) - 0.1 * reference(normal(3, 4), 0.5)) < 1e-13


def test_labels_and_masks_shaped_like_a_callable_module_are_data(capsys):
    params = filled(lambda: eqx.nn.MLP(3, 2, 4, 2, key=KEY))
    labels = jax.tree.map(lambda leaf: "square" if leaf.shape == (4, 4) else "other", params)
    mask = jax.tree.map(lambda leaf: leaf.shape == (2, 4), params)
    assert callable(labels) and callable(mask)
    for options in ((labels, mask), (lambda _: labels, lambda _: mask)):
        given = dict(zip(("labels", "exclude"), options))
        table = rules(capsys, params, powers={"square": 0.5}, **given)
        assert [table[f"layers.{i}.weight"][3] for i in range(3)] == ["0", "0.5", "-"]


def test_the_exact_label_wins_and_then_the_longest_pattern(capsys):
    params = {"blocks": [{"up": normal(2, 2), "down": normal(2, 2)}] * 2, "head": normal(2, 2)}
    clocks = {"*": 1.5, "blocks": 2, "blocks.*.down": 3, "blocks.1.down": lambda step: 4}
    table = rules(capsys, params, clocks=clocks)
    assert [cells[-1] for cells in table.values()] == ["3", "2", "schedule", "2", "1.5"]


@pytest.mark.parametrize("scaling, consistent_rms", [("width", None), ("adamw", 0.2)])
def test_scalings_match_optax_once_its_iteration_converges(scaling, consistent_rms):
    params = {"wide": normal(10, 24), "tall": normal(24, 10), "low": np.zeros((10, 24))}
    params["low"][:3] = normal(3, 24)
    exact = {"ns_coeffs": (1.5, -0.5, 0.0), "ns_steps": 30, "beta": 0.0}
    theirs = optax.contrib.muon(1.0, consistent_rms=consistent_rms, **exact)
    wanted = jax.jit(theirs.update)(params, theirs.init(params), params)[0]
    found = direction(params, layout="flax", scaling=scaling)
    for name in params:
        np.testing.assert_allclose(found[name], -wanted[name], atol=1e-10)


@pytest.mark.parametrize("method", ["accurate", "gram", "polynomial"])
def test_the_spectral_scaling_sets_the_norm_at_any_rank(method):
    low = with_values([3.0, 1.0], (24, 10))
    found = direction(low, layout="equinox", scaling="spectral", method=method)
    np.testing.assert_allclose(np.linalg.svd(found)[1][:3], [2.4**0.5] * 2 + [0], atol=1e-2)


def test_describe_needs_the_bare_optimizer():
    with pytest.raises(TypeError, match="before any chain"):
        hf.optim.describe(optax.chain(hf.muon(0.1)), {})


@pytest.mark.parametrize("factory", [hf.muon, hf.optim.shampoo, hf.optim.soap])
def test_an_equinox_convolution_needs_no_layout(factory):
    layer = eqx.nn.Conv1d(2, 4, 3, key=KEY)
    step = lambda optimizer: jax.jit(optimizer.update)(layer, optimizer.init(layer), layer)[0]
    assert eqx.tree_equal(step(factory(0.1)), step(factory(0.1, layout="equinox")))
