"""A failure as one message and an exit status."""

import contextlib
import errno
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from .._core.display import printable
from ..runner.specs import SOURCES

# These come with a message meant for the user. Any other kind is a fault in somebody's code.
_EXPLAINED = (ValueError, TypeError, OSError, RuntimeError, ImportError, MemoryError)
_INTERRUPTED = 130
# How long a run may take to stop by itself after Ctrl-C.
_GRACE_SECONDS = 5


def guarded(command: Callable[[], int | None], *, show_traceback: bool) -> int:
    """The exit status of `command`, after reporting whatever it raised."""
    show_traceback |= os.environ.get("HIERFLOW_TRACEBACK", "0") not in ("", "0")
    if not show_traceback:  # JAX would add a note on the frames of a traceback that is not shown.
        os.environ.setdefault("JAX_TRACEBACK_FILTERING", "off")
    try:
        return command() or 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if show_traceback:
            traceback.print_exc()
        else:
            lines = [f"hierflow: {_describe(error)}", *getattr(error, "__notes__", ())]
            print(printable("\n".join(lines)), file=sys.stderr)
        status = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        _leave_at_once(status)
        return status


def _describe(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        file = f"cannot write {error.filename}: " if error.filename else ""
        return f"error: {file}the disk is full ({error.strerror}). Free some space."
    message = str(error).strip()
    if not (isinstance(error, _EXPLAINED) and message):
        message = f"{type(error).__name__}: {message} (--traceback shows where)"
    frames = traceback.extract_tb(error.__traceback__)
    built_in = os.path.dirname(getattr(sys.modules.get("hierflow.recipes"), "__file__", None) or "")
    own = [f for f in frames if f.filename in SOURCES and os.path.dirname(f.filename) != built_in]
    place = f" [{own[-1].filename}, line {own[-1].lineno}]" if own else ""
    return f"error: {message}{place}"


def _leave_at_once(status: int) -> None:
    """End the process if a normal exit would wait: for a compiled loop, which nothing can cancel,
    or for the other processes of a cluster, which are waiting for this one."""
    jax = sys.modules.get("jax")
    if jax is None:
        return
    unfinished = (not array.is_deleted() and not array.is_ready() for array in jax.live_arrays())
    if jax.distributed.is_initialized() or (status == _INTERRUPTED and any(unfinished)):
        _exit(status)


def _exit(status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C end the process even while the main thread is held inside native code.

    Python raises `KeyboardInterrupt` only when such a call returns. So a second thread hears of
    the signal, and ends the process if the block has not ended soon after. Writes are atomic.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    (reader, writer), finished = socket.socketpair(), threading.Event()
    writer.setblocking(False)

    def watch() -> None:
        with reader:
            while signals := reader.recv(64):
                if signal.SIGINT in signals and not finished.wait(_GRACE_SECONDS):
                    print("hierflow: interrupted. Continue with --resume.", file=sys.stderr)
                    _exit(_INTERRUPTED)

    threading.Thread(target=watch, daemon=True).start()
    earlier = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        finished.set()
        signal.set_wakeup_fd(earlier)
        writer.close()
