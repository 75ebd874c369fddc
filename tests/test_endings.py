"""Commands that are interrupted, or that have too little memory."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import ROOT, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and /proc")

IN_A_KERNEL = """
import ctypes, pathlib, sys
from kgen.cli.endings import tidy_endings
with tidy_endings():
    libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(lock)
    pathlib.Path(sys.argv[1], "started.so").touch()
    libc.pthread_mutex_lock(lock)  # This never returns to Python.
"""
CHECK = ["-m", "kgen", "check", "--device", "emulator", "--examples", "200", "transpose"]


@pytest.mark.parametrize(
    ("words", "send"),
    [(CHECK, os.killpg), ([*CHECK, "max"], os.killpg), ([*CHECK, "max"], os.kill), (None, os.kill)],
    ids=["one spec", "several", "several, to the parent alone", "in native code"],
)
def test_ctrl_c_ends_it_and_its_workers_promptly(tmp_path, words, send):
    process = subprocess.Popen(
        [sys.executable, *(words or ["-c", IN_A_KERNEL, tmp_path])],
        cwd=ROOT,
        env=os.environ | {"KGEN_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while process.poll() is None and not any(tmp_path.iterdir()):
            time.sleep(0.05)
        send(process.pid, signal.SIGINT)
        # The workers share this pipe, so it ends only when they have.
        _, errors = process.communicate(timeout=5)
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT) and errors == ""


INTERRUPTED = """
import gc, signal, time
from kgen.cli.endings import tidy_endings
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(*_):
    signal.raise_signal(signal.SIGINT)
with tidy_endings():
    try:
        {}
    finally:
        print("tidied")
"""


@pytest.mark.parametrize(
    "lines",
    [
        ["gc.callbacks.append(interrupt)", "gc.collect()", "gc.callbacks.clear()", "time.sleep(60)"],
        ["type('Doomed', (), {'__del__': interrupt})()", "time.sleep(60)"],
        ["type('Doomed', (), {'__del__': interrupt})()"],
        ["try: interrupt()", "except BaseException as error: raise ImportError from error"],
        ["try: interrupt()", "except BaseException: pass"],
    ],
    ids=["in a collection", "in a finaliser", "in the last finaliser", "made another error", "swallowed"],
)
def test_ctrl_c_ends_it_quietly_wherever_it_lands(lines):
    program = INTERRUPTED.format("\n        ".join(lines))
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGINT, "tidied\n", "")


LIMIT = """
import resource
def limit(spare):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare if spare else -1, -1))
"""


@pytest.mark.parametrize(("threads", "length"), [(1024, 2**12), (32, 2**24)], ids=["stacks", "records"])
def test_the_emulator_reports_a_lack_of_memory_and_recovers(threads, length):
    printed = python(f"""{LIMIT}
import kgen, numpy as np
from kgen.runtime import emulator
from tests.helpers import formula
op = formula("x + 1", "uint8[i]", x="uint8[i]", schedule={{"threads": {threads}}})
# The limit comes after the build, which needs more.
library = emulator._library
emulator._library = lambda *key: (library(*key), limit(2**25))[0]
try:
    op.emulate(np.zeros({length}, np.uint8))
except kgen.Error as error:
    print(error)
emulator._library = library
limit(None)
print(op.emulate(np.zeros(99, np.uint8)).sum())
""")
    assert "ran out of memory" in printed and printed.endswith("\n99\n")


def test_a_command_reports_a_thread_that_cannot_start():
    program = f"""{LIMIT}
import threading
from kgen.cli.main import main
threading.stack_size(2**30)
limit(2**28)
main()
"""
    command = [sys.executable, "-c", program, "check", "sum", "--device", "emulator", "--examples", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and done.stderr.startswith("error: out of memory")


def test_a_check_passes_in_two_gigabytes_of_addresses():
    check = "print(kgen.check(kgen.ops.transpose, device='emulator', examples=100))"
    assert "agree with NumPy" in python(f"{LIMIT}import kgen\nlimit(2**31)\n{check}")
