"""`Tuning` from a poor start, beside a full grid and Optuna's default sampler over a plain loop.

Run `python -m tests.benchmarks.search`, with Optuna installed. Each search begins 30 times below
the grid's best rate and decay, and Optuna gets the grid's range.
"""

import functools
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


def batches_of(task):
    """The rows that `Tuning`'s run takes at each step, so that all searches face one function."""
    run = hf.evolve(task, optax.sgd(0), 0, key=KEY, method=hf.Simulate(1))
    numbered = hf.Dataset(task.data.x, np.arange(task.data.samples), batch_size=BATCH)
    order = run.replay()[1].held
    return np.stack([numbered.batch(order, step, KEY).y for step in range(STEPS)])


def plain(task, batches):
    """The validation loss as a function of the settings, from a jitted step in a Python loop."""
    x, y = map(np.asarray, (task.data.x, task.data.y))
    loss = lambda p, x, y: cross_entropy(jax.vmap(task.rebuild(p))(x), y).mean()

    @jax.jit
    def step(parameters, state, settings, x, y):
        update, state = adamw(*settings).update(jax.grad(loss)(parameters, x, y), state, parameters)
        return optax.apply_updates(parameters, update), state

    def train(*settings):
        parameters, state = task.parameters, adamw(*settings).init(task.parameters)
        for rows in batches:
            parameters, state = step(parameters, state, settings, x[rows], y[rows])
        return float(np.nan_to_num(scored(parameters, *task.data.validation), nan=1e9))

    scored = jax.jit(loss)
    return train


def with_optuna(train, wanted, seed):
    start = time.perf_counter()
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
    grid, batches = list(itertools.product(RATES.tolist(), DECAYS.tolist())), batches_of(task)
    train = plain(task, batches)
    losses = [train(*settings) for settings in grid]
    (rate, decay), best = grid[np.argmin(losses)], min(losses)
    settings = {"learning_rate": [rate / 60, rate / 30], "weight_decay": [decay / 90, decay / 30]}
    tune = hf.task.Tuning(STEPS, settings, key=KEY, method=hf.Simulate(1), stride=STEPS)

    def own():
        start, sweep = time.perf_counter(), tune(task, adamw)
        return time.perf_counter() - start, sweep

    def first_and_second(search):
        jax.clear_caches()
        return search(), search()

    (first, sweep), (second, _) = first_and_second(own)
    searches = (functools.partial(with_optuna, train, NEAR * best, seed) for seed in range(5))
    (their_first, trials), (their_second, _) = np.median(list(map(first_and_second, searches)), 0)
    print(
        f"{name}: {train(*sweep.settings.values()) / best:.3f} of the best, {len(sweep.tried)} "
        f"settings in {first:.2f} s, and {second:.2f} s once compiled. Optuna takes {trials:g}, "
        f"so the ratios are {first / their_first:.2f} and {second / their_second:.2f}.",
        flush=True,
    )


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    compare("Digits, 64 units", task_of(None, 64, 1))
    compare("Digits, 2 x 128 units", task_of(None, 128, 2))
    compare("MNIST-1D, 2 x 100 units", task_of("mnist1d", 100, 2))
