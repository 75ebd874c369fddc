"""How a command ends early: promptly on Ctrl-C, and with a message when it fails or lacks memory."""

import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker

from kgen.cli.terminal import console
from kgen.errors import Error

# How long a command has to remove its temporary files and its progress bar.
_GRACE_SECONDS = 1
_RETRY_SECONDS = 0.02


class _Interrupted(BaseException):
    """Click would turn a KeyboardInterrupt into the status 1, which means a mismatch."""


def _interrupt_again(unraisable: "sys.UnraisableHookArgs") -> None:
    """A signal may land in a finaliser or a callback of the collector, whose errors Python only prints."""
    if unraisable.exc_type is _Interrupted:
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
    else:
        sys.__unraisablehook__(unraisable)


def _watch(signals: int) -> None:
    """Python handles a signal only between two of its own steps, and a kernel or a compile is one step."""
    while os.read(signals, 1)[0] != signal.SIGINT:
        pass
    time.sleep(_GRACE_SECONDS)
    console(stderr=True).show_cursor()
    os._exit(128 + signal.SIGINT)


@contextmanager
def _interruptible() -> Iterator[None]:
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # A script has put it in the background.
        yield
        return
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    threading.Thread(target=_watch, args=[signals], daemon=True).start()
    pressed = False

    def interrupt(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGALRM, interrupt)
        raise _Interrupted

    sys.unraisablehook = _interrupt_again
    signal.signal(signal.SIGINT, interrupt)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        yield
    finally:
        # A library may have swallowed the exception, or turned it into one of its own.
        if pressed:
            signal.setitimer(signal.ITIMER_REAL, 0)
            sys.stdout.flush()
            # Only an end by the signal itself stops a shell's loop too.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)


@contextmanager
def interrupts_held() -> Iterator[None]:
    """A worker that starts here sees no Ctrl-C until it is ready for one, and so prints no traceback."""
    resource_tracker.ensure_running()  # Starting that would let the signal through again.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def _is_lack_of_memory(error: Exception) -> bool:
    """Under `ulimit -v`, a thread's stack and a library fail to be mapped, and have no error of their own."""
    signs = ("can't start new thread", "failed to map segment", os.strerror(errno.ENOMEM))
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def tidy_endings() -> Iterator[None]:
    try:
        with _interruptible():
            yield
    except Exception as error:
        if isinstance(error, Error):
            message = str(error)
        elif _is_lack_of_memory(error):
            message = f"out of memory{f' ({error})' * bool(str(error))}. If `ulimit -v` is set, raise it."
        else:
            raise
        console(stderr=True).print(f"error: {message}", style="red")
        sys.exit(2)
