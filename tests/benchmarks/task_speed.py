"""`Simulate` beside plain JAX on a drawn matrix, in float32.

Run `python -m tests.benchmarks.task_speed fresh|reused|million`. The plain program records
only its training loss, and `evolve` all of its records. Both draw their data in the timed call.
"""

import resource
import sys
import time

import jax
import optax

import hierflow as hf
from tests.task.plain import committee, smooth

KEY, ADAM = jax.random.key(0), optax.adam(1e-3)


def seconds(call, rounds):
    """The least time of some calls, after one that compiles."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times[1:])


def plain(task, steps):
    n, d = task.data.samples, task.dimension
    draw = lambda key: jax.random.normal(key, (n, d))

    def loss(model, x):
        return ((jax.vmap(model)(x) - jax.vmap(task.teacher)(x)) ** 2).mean() / 2

    @jax.jit
    def train(model, key):
        fixed = draw(key) if task.data.reuse else None

        def step(carry, key):
            value, gradient = jax.value_and_grad(loss)(
                carry[0], draw(key) if fixed is None else fixed
            )
            update, state = ADAM.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], update), state), value

        return jax.lax.scan(step, (model, ADAM.init(model)), jax.random.split(key, steps))[1]

    return lambda: train(task.model, KEY)


def lazy(task, steps):
    return lambda: hf.evolve(task, ADAM, steps, key=KEY, method=hf.Simulate(1)).train_loss.mean


def reused(d):
    teacher, data = hf.Teacher(smooth, k=2), hf.Gaussian(2 * d)
    return hf.Task(committee(d), teacher, data, first_layer=lambda m: m.hidden)


def main(case):
    if case == "fresh":
        student = hf.ThreeLayer.init(KEY, 10_000, (6, 4), row_norm=0.3)
        task = hf.Task(student, hf.models.hierarchy_teacher(), hf.Gaussian(10_000, reuse=False))
        ours, theirs = seconds(lazy(task, 200), 3) / 200, seconds(plain(task, 3), 2) / 3
        print(f"A step: {ours * 1e3:.2f} ms against {theirs * 1e3:.0f} ms, {theirs / ours:.0f}x")
    elif case == "reused":
        task = reused(20_000)
        ours, theirs = seconds(lazy(task, 50), 3), seconds(plain(task, 50), 1)
        print(f"Fifty steps: {ours:.2f} s against {theirs:.1f} s, {theirs / ours:.0f}x")
    else:
        d, steps = 1_000_000, 20
        ours = seconds(lazy(reused(d), steps), 1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(f"{steps} steps at d = {d:,}: {ours:.1f} s, and {peak:.2f} GB for the whole process")


if __name__ == "__main__":
    main(sys.argv[1])
