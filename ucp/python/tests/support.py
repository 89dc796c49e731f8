"""What the tests share."""

import os
import random
import signal
import time
from pathlib import Path

import rucx

# Seconds after which something that should happen counts as never happening.
PATIENCE = 30
# A message of this size waits for its receive.
LONG = 4 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def worker_on(transport):
    return rucx.Worker(rucx.Context(tls=transport))


class Pair:
    """Two workers of this process. `endpoint` leads from `near` to `far`, and `back` back."""

    def __init__(self, transport):
        self.near_context, self.far_context = (rucx.Context(tls=transport) for _ in range(2))
        self.near, self.far = rucx.Worker(self.near_context), rucx.Worker(self.far_context)
        self.endpoint = self.near.connect(self.far.address)
        self.back = self.far.connect(self.near.address)

    def share(self, buffer, access=None):
        """A region of the far side's, and the near side's key to it."""
        region = self.far_context.map(buffer, access)
        return region, self.endpoint.unpack_key(region.pack_key())


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def is_exported(buffer):
    """Whether something holds the bytes of a bytearray in place."""
    try:
        buffer.append(0)
    except BufferError:
        return True
    buffer.pop()
    return False


def stop_self():
    os.kill(os.getpid(), signal.SIGSTOP)


def thread_status(pid, tid=None):
    lines = Path(f"/proc/{pid}/task/{tid or pid}/status").read_text().splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


class Peer:
    """Another process."""

    def __init__(self, process):
        self.process = process

    def line(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return line.strip()

    def await_stop(self):
        assert os.WIFSTOPPED(os.waitpid(self.process.pid, os.WUNTRACED)[1]), self.finish()

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def finish(self):
        """Its output, once it has exited cleanly."""
        output, errors = self.process.communicate(timeout=PATIENCE)
        assert (self.process.returncode, errors) == (0, "")
        return output.strip()
