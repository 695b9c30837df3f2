"""Small recipes, and the command line in a process of its own."""

import os
import subprocess
import sys
import textwrap

COUNTING = '''
    """Adds <numbers>."""
    import dataclasses
    from pathlib import Path
    import jax.numpy as jnp

    @dataclasses.dataclass(frozen=True)
    class Options:
        steps: int = 1000
        """How many steps, 100% of them."""
        rate: float = 0.5
        widths: tuple[int, int] = (3, 2)
        optimizer: tuple[str, ...] = ()

    QUICK = {"steps": 5}
    AT_IMPORT = jnp.asarray(1.0).dtype.name

    def run(options, study):
        total = study.stage("sum", lambda: options.steps * options.rate)
        if Path(__file__).with_name("fail").exists():
            raise KeyError("lost")
        study.summary(total=total, dtype=jnp.asarray(1.0).dtype.name, at_import=AT_IMPORT)
        study.summary(devices=study.mesh.size)
        study.answer(f"The total is [bold]{total}[/bold].")
'''


def write(path, source):
    path.write_text(textwrap.dedent(source).lstrip())
    return path


def start(*arguments, cwd):
    """`hierflow ARGUMENTS...` on the CPU, with its output in one pipe."""
    return subprocess.Popen(
        [sys.executable, "-m", "hierflow.cli", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes, timeout=600):
    """The output of each process. None is left running, whatever happens."""
    try:
        return [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
