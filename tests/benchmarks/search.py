"""`Tuning` from a poor start, beside a full grid and Optuna's default sampler over a plain loop.

Run `python -m tests.benchmarks.search`, with Optuna installed. Each search begins 30 times below
the grid's best rate and decay, and Optuna gets the grid's range. Seconds include compiling.
"""

import itertools
import time

import equinox as eqx
import jax
import numpy as np
import optax
import optuna

import hierflow as hf

KEY, STEPS, BATCH, NEAR, MOST_TRIALS = jax.random.key(0), 300, 64, 1.03, 100
RATES, DECAYS = np.geomspace(1e-4, 1, 9), np.geomspace(1e-3, 10, 9)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def task_of(source, width, depth):
    loaded = hf.runner.load_data(source)
    data = hf.Dataset(loaded.x, loaded.y, validation=loaded.held_out, batch_size=BATCH)
    return hf.Task(
        eqx.nn.MLP(data.x.shape[1], 10, width, depth, key=KEY), data=data, loss=cross_entropy
    )


def adamw(learning_rate, weight_decay):
    return optax.adamw(
        optax.cosine_decay_schedule(learning_rate, STEPS, 0), weight_decay=weight_decay
    )


def plain(task):
    """The validation loss as a function of the settings, from a jitted step in a Python loop."""
    (x, y), rng = map(np.asarray, (task.data.x, task.data.y)), np.random.default_rng(0)
    loss = lambda p, x, y: cross_entropy(jax.vmap(task.rebuild(p))(x), y).mean()
    batches = rng.permuted(np.tile(np.arange(len(y)), (STEPS, 1)), axis=1).ravel()[: STEPS * BATCH]

    @jax.jit
    def step(parameters, state, settings, x, y):
        update, state = adamw(*settings).update(jax.grad(loss)(parameters, x, y), state, parameters)
        return optax.apply_updates(parameters, update), state

    def train(*settings):
        parameters, state = task.parameters, adamw(*settings).init(task.parameters)
        for rows in batches.reshape(STEPS, BATCH):
            parameters, state = step(parameters, state, settings, x[rows], y[rows])
        return float(np.nan_to_num(scored(parameters, *task.data.validation), nan=1e9))

    scored = jax.jit(loss)
    return train


def with_optuna(task, wanted, seed):
    start, train = time.perf_counter(), plain(task)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    for count in range(1, MOST_TRIALS + 1):
        trial = study.ask()
        ranges = {"rate": RATES, "decay": DECAYS}
        value = train(*(trial.suggest_float(n, v[0], v[-1], log=True) for n, v in ranges.items()))
        study.tell(trial, value)
        if value <= wanted:
            return time.perf_counter() - start, count
    return time.perf_counter() - start, np.inf


def compare(name, task):
    grid, train = list(itertools.product(RATES.tolist(), DECAYS.tolist())), plain(task)
    losses = [train(*settings) for settings in grid]
    (rate, decay), best = grid[np.argmin(losses)], min(losses)
    settings = {"learning_rate": [rate / 60, rate / 30], "weight_decay": [decay / 90, decay / 30]}
    start = time.perf_counter()
    sweep = hf.task.Tuning(STEPS, settings, key=KEY, method=hf.Simulate(1), stride=STEPS)(
        task, adamw
    )
    own, found = time.perf_counter() - start, train(*sweep.settings.values())
    theirs, trials = np.median([with_optuna(task, NEAR * best, seed) for seed in range(3)], axis=0)
    print(
        f"{name}: {found / best:.3f} of the best, {len(sweep.tried)} settings in {own:.1f} s; ",
        end="",
    )
    print(f"Optuna takes {trials:g} in {theirs:.1f} s, {own / theirs:.2f}x", flush=True)


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    compare("Digits, 64 units", task_of(None, 64, 1))
    compare("Digits, 2 x 128 units", task_of(None, 128, 2))
    compare("MNIST-1D, 2 x 100 units", task_of("mnist1d", 100, 2))
