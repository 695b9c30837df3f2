"""One residual CNN in three frameworks, with the same weights.

A convolution, BatchNorm and dropout sit in a rematerialised block that returns a tuple. Two dense
layers follow under a scan, and the head's weights are read without calling it.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

from tests.frameworks import nnx

WIDTH, DEPTH, CLASSES = 3, 2, 5
_random = np.random.default_rng(0)
KERNEL = _random.normal(size=(2, 2, WIDTH, WIDTH)) / 2
SCALE, SHIFT, MEAN, VARIANCE = _random.uniform(0.5, 1.5, (4, WIDTH))
STACK = _random.normal(size=(DEPTH, WIDTH, WIDTH))
HEAD = _random.normal(size=(WIDTH, CLASSES))
DENSE = {"use_bias": False, "param_dtype": float}


def reference(images, block=1.0, layers=(1.0, 1.0), block_input=1.0):
    """The network in NumPy, with channel scales at each site. Returns the logits and the sites."""
    x = images * block_input
    padded = np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])
    size = x.shape[1]
    mixed = sum(padded[:, i : i + size, j : j + size] @ KERNEL[i, j] for i, j in np.ndindex(2, 2))
    sites = [x, block * (x + np.tanh((mixed - MEAN) / np.sqrt(VARIANCE + 1e-5) * SCALE + SHIFT))]
    hidden = sites[1].mean((1, 2))
    for weight, scale in zip(STACK, layers):
        sites.append(scale * (hidden @ weight))
        hidden = np.tanh(sites[-1])
    return hidden @ HEAD, sites


class EquinoxBlock(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout

    def __call__(self, x, state):
        hidden, state = self.norm(self.conv(x), state)
        return x + self.drop(jnp.tanh(hidden)), state


class EquinoxNet(eqx.Module):
    block: EquinoxBlock
    stack: eqx.nn.Linear
    head: eqx.nn.Linear

    def __init__(self):
        options = {"use_bias": False, "key": jax.random.key(0)}
        given = lambda layer, weight: eqx.tree_at(lambda m: m.weight, layer, jnp.asarray(weight))
        conv = eqx.nn.Conv2d(WIDTH, WIDTH, 2, padding=((0, 1), (0, 1)), **options)
        norm = given(eqx.nn.BatchNorm(WIDTH, "batch", mode="ema"), SCALE)
        norm = eqx.tree_at(lambda m: m.bias, norm, jnp.asarray(SHIFT))
        conv = given(conv, KERNEL.transpose(3, 2, 0, 1))
        self.block = EquinoxBlock(conv, norm, eqx.nn.Dropout(0.5))
        self.stack = given(eqx.nn.Linear(WIDTH, WIDTH, **options), STACK.transpose(0, 2, 1))
        self.head = given(eqx.nn.Linear(WIDTH, CLASSES, **options), HEAD.T)

    def __call__(self, x, state):
        block = eqx.filter_checkpoint(lambda block, x, state: block(x, state))
        x, state = block(self.block, x.transpose(2, 0, 1), state)
        step = lambda hidden, layer: (jnp.tanh(layer(hidden)), None)
        return self.head.weight @ jax.lax.scan(step, x.mean((1, 2)), self.stack)[0], state


def equinox_model():
    model, state = eqx.nn.make_with_state(EquinoxNet)()
    statistics = (jnp.asarray(MEAN), jnp.asarray(VARIANCE))
    return model, {"state": state.set(model.block.norm.ema_state_index, statistics)}


class NNXBlock(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(WIDTH, WIDTH, (2, 2), rngs=rngs, **DENSE)
        self.norm = nnx.BatchNorm(WIDTH, param_dtype=float, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return x + self.drop(jnp.tanh(self.norm(self.conv(x)))), x.sum()


class NNXNet(nnx.Module):
    def __init__(self, rngs):
        self.block = NNXBlock(rngs)
        self.stack = nnx.Linear(WIDTH, WIDTH, rngs=rngs, **DENSE)
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs, **DENSE)

    def __call__(self, x):
        x, _ = nnx.remat(lambda block, x: block(x))(self.block, x)
        step = lambda hidden, layer: jnp.tanh(layer(hidden))
        layers = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return layers(x.mean((1, 2)), self.stack) @ self.head.kernel[...]


def nnx_model():
    model = nnx.eval_shape(lambda: NNXNet(nnx.Rngs(0)))
    norm, model.block.drop = model.block.norm, nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    variables = [model.block.conv.kernel, model.stack.kernel, model.head.kernel]
    variables += [norm.scale, norm.bias, norm.mean, norm.var]
    for variable, value in zip(variables, [KERNEL, STACK, HEAD, SCALE, SHIFT, MEAN, VARIANCE]):
        variable.set_value(jnp.asarray(value))
    return model, {}


class LinenBlock(linen.Module):
    train: bool

    @linen.compact
    def __call__(self, x):
        hidden = linen.jit(linen.Conv)(WIDTH, (2, 2), name="conv", **DENSE)(x)
        hidden = linen.BatchNorm(not self.train, name="norm", param_dtype=float)(hidden)
        return x + linen.Dropout(0.5, deterministic=not self.train)(jnp.tanh(hidden)), x.sum()


class LinenLayer(linen.Module):
    @linen.compact
    def __call__(self, hidden, _):
        return jnp.tanh(linen.Dense(WIDTH, name="dense", **DENSE)(hidden)), None


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x, _ = linen.remat(LinenBlock)(train, name="block")(x)
        layers = linen.scan(LinenLayer, {"params": 0}, split_rngs={"params": True}, length=DEPTH)
        hidden, _ = layers(name="stack")(x.mean((1, 2)), None)
        return hidden @ self.param("head", linen.initializers.zeros, (WIDTH, CLASSES))


def linen_model():
    block = {"conv": {"kernel": KERNEL}, "norm": {"scale": SCALE, "bias": SHIFT}}
    variables = {
        "params": {"block": block, "stack": {"dense": {"kernel": STACK}}, "head": HEAD},
        "batch_stats": {"block": {"norm": {"mean": MEAN, "var": VARIANCE}}},
    }
    state = jax.tree.map(jnp.asarray, variables)
    return LinenNet(), {"state": state, "call": lambda model, x: model(x, train=False)}
