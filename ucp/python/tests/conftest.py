import faulthandler
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import PATIENCE, Pair, Peer

os.environ["UCX_NET_DEVICES"] = "lo"


@pytest.fixture(autouse=True)
def watchdog():
    """Ends the run, with each thread's stack, if a test hangs."""
    faulthandler.dump_traceback_later(2 * PATIENCE, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def pair(transport):
    pair = Pair(transport)
    with pair.near, pair.far:
        yield pair


@pytest.fixture
def spawn():
    """Runs a function of a test's module in a process of its own."""

    def spawn(function, *arguments):
        code = f"import {function.__module__} as m; m.{function.__name__}(*{arguments!r})"
        process = subprocess.Popen(
            [sys.executable, "-W", "error", "-c", code],
            cwd=Path(__file__).parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return Peer(process)

    with ExitStack() as stack:
        yield spawn
