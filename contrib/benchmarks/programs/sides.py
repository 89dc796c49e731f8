"""What the Python programs share: two pinned processes, and the name of the library in use."""

import ctypes
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

Side = Callable[[Connection], None]


def run_pinned(side: Side, core: int, peer: Connection) -> None:
    os.sched_setaffinity(0, {core})
    side(peer)


def run_pair(first: Side, second: Side) -> None:
    """Runs `first` here and `second` in a new process, each on a core of its own."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("two cores are needed")
    ours, theirs = multiprocessing.Pipe()
    spawning = multiprocessing.get_context("spawn")
    peer = spawning.Process(target=run_pinned, args=(second, cores[1], theirs), daemon=True)
    peer.start()
    theirs.close()
    run_pinned(first, cores[0], ours)
    peer.join()
    if peer.exitcode != 0:
        sys.exit(f"the peer ended with status {peer.exitcode}")


def loaded_ucp() -> str:
    """The libucp that this process calls. One that is preloaded wins over a wheel's own."""
    preloaded = re.findall(r"[^: ]*/libucp[^/: ]*", os.environ.get("LD_PRELOAD", ""))
    mapped = re.findall(r"/\S*/libucp[^/\s]*", Path("/proc/self/maps").read_text())
    path = next(path for path in [*preloaded, *mapped] if str(Path(path).resolve()) in mapped)
    if (Path(path).parent / "rucx").is_dir():
        return "rucx's libucp"
    version = ctypes.CDLL(path).ucp_get_version_string
    version.restype = ctypes.c_char_p
    return f"UCX {version().decode()}"
