"""What lasts beyond one command: nothing after Ctrl-C, and the compiled programs otherwise."""

import signal
import time

import pytest

from hierflow.runner import load_run
from tests.runner.helpers import finish, start, write

BUSY = '''
    """Works for hours."""
    import hashlib
    import jax, jax.numpy as jnp

    def run(options, study):
        step = lambda _, w: jnp.tanh(w @ w)
        loop = jax.jit(lambda w: jax.lax.fori_loop(0, 10**9, step, w))
        start = jnp.ones((200, 200))
        loop = loop.lower(start).compile()
        print("started", flush=True)
        {}
'''
COMPILING = '''
    """Compiles one program."""
    import jax, jax.numpy as jnp

    def run(options, study):
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        value = jax.jit(lambda x: jnp.sort(x)[0] + 1)(jnp.array([3.0, 2.0]))
        study.summary(value=value, hit=any(hits))
'''


@pytest.mark.parametrize(
    "work", ["float(loop(start)[0, 0])", 'hashlib.pbkdf2_hmac("sha512", b"", b"", 2 * 10**9)']
)
def test_one_ctrl_c_ends_a_compiled_loop_and_a_native_call(tmp_path, work):
    write(tmp_path / "busy.py", BUSY.format(work))
    # A shell that starts the tests in the background has its children ignore Ctrl-C.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start("run", "busy.py", "--no-cache", cwd=tmp_path)
    signal.signal(signal.SIGINT, previous)
    next(line for line in process.stdout if "started" in line)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    (output,) = finish(process, timeout=60)
    assert process.returncode == 130 and "interrupted" in output


def test_compiled_programs_are_reused_and_a_damaged_one_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("JAX_ENABLE_COMPILATION_CACHE", raising=False)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    write(tmp_path / "small.py", COMPILING)

    def hits():
        (output,) = finish(start("run", "small.py", "--out", "run", "--overwrite", cwd=tmp_path))
        summary = load_run(tmp_path / "run").summary
        assert summary["value"] == 3 and "Error" not in output
        return summary["hit"]

    assert not hits()
    entries = list((tmp_path / "cache" / "hierflow" / "compiled").glob("*-cache"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:50])
    assert entries and not hits() and hits()
