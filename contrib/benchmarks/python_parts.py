"""The `pages` and `asyncio` parts: the Python package beside NIXL, UCXX and asyncio's own TCP.

Each program gets a network of its own that has only loopback, and says which library it has loaded.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rig import (
    HERE,
    HOST_TRANSPORTS,
    UCX_TUNING,
    BenchError,
    Command,
    Costs,
    Rig,
    find,
    read_times,
    run,
)
from tables import comparison, ratio

LOOPBACK_ONLY: Command = (
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
)
BATCHES, ROUND_TRIPS = 7, 2000
# UCXX's default is a progress thread, which is much slower on a core that it has to share.
UCXX_MODES = ("polling", "blocking")
ASYNCIO_BACKENDS = ("streams", "sockets", "protocol")
# Both clients ask to hear of failures, and UCX then leaves shared memory out unless it has this.
TUNING = {**UCX_TUNING, "UCX_MM_ERROR_HANDLING": "y"}


@dataclass
class Contender:
    """How to run a program on one library."""

    backend: str
    interpreter: Command
    # A pattern for the program's account of its library, and that account.
    expected: str
    # The transports that it needs besides the one measured.
    helpers: str = "self"
    library: str = ""

    def measure(self, program: str, transport: str, repeats: int) -> Costs:
        settings = {
            "UCX_TLS": f"{transport},{self.helpers}",
            "UCX_NET_DEVICES": "lo",
            "OPENBLAS_NUM_THREADS": "1",
        }
        arguments: Command = ["-B", HERE / "programs" / program, self.backend, repeats]
        output = run([*LOOPBACK_ONLY, *with_settings(settings), *self.interpreter, *arguments])
        self.library = find(rf"^library ({self.expected})$", output)[1]
        return read_times(output)


def with_settings(settings: Mapping[str, str], *command: str | Path) -> Command:
    return ["env", *(f"{name}={value}" for name, value in settings.items()), *command]


def client(name: str) -> Path:
    return Path(os.environ["RUCX_CLIENTS"]) / name


def compare(rig: Rig, program: str, repeats: int, rivals: dict[str, Contender]) -> Iterator[str]:
    contenders = {"rucx": Contender("rucx", [os.environ["RUCX_PYTHON"]], "rucx .*"), **rivals}
    for transport in HOST_TRANSPORTS:
        arguments = program, transport, rig.repeats(repeats)
        turns = {name: partial(each.measure, *arguments) for name, each in contenders.items()}
        yield f"### {transport}"
        rounds = rig.take_turns(turns)
        yield comparison(rounds)
        if own := [name for name in rivals if name.startswith("asyncio ")]:
            for case in rounds["rucx"][0]:
                least, fastest = min((ratio(rounds, name, case), name) for name in own)
                yield f"The ratio to the fastest of asyncio's own, {fastest}, is {least:.2f}."
    yield "\n".join(f"- {name}: {each.library}" for name, each in contenders.items())


def replace_nixls_ucx(rig: Rig) -> dict[str, str]:
    """Settings that put NIXL on the UCX that the other parts use.

    Its wheel has a UCX of its own under other names, and hangs if both are loaded. So the other is
    preloaded under those names too.
    """
    aliases = rig.scratch / "ucx-for-nixl"
    aliases.mkdir(exist_ok=True)
    libraries = {}
    for own in client("nixl").glob("lib/python*/site-packages/nixl_cu12.libs/libuc[mpst]-*"):
        libraries[own.name] = rig.ucx.prefix / "lib" / f"{own.name.split('-')[0]}.so.0"
        (aliases / own.name).unlink(missing_ok=True)
        (aliases / own.name).symlink_to(libraries[own.name])
    preloads = [*map(str, libraries.values()), *libraries]
    return {"LD_LIBRARY_PATH": str(aliases), "LD_PRELOAD": ":".join(preloads)}


def pages(rig: Rig) -> Iterator[str]:
    launcher, python = rig.rucx.prefix / "bin/rucx-run", client("nixl") / "bin/python"
    if not launcher.exists():
        raise BenchError(f"{launcher} is missing")
    on_ucx = with_settings(TUNING | replace_nixls_ucx(rig), python)
    rivals = {
        "NIXL on UCX 1.22": Contender("nixl", on_ucx, r"UCX 1\.22\.\S+"),
        "NIXL on its own UCX": Contender("nixl", with_settings(TUNING, python), "UCX .*"),
        "NIXL on rucx": Contender("nixl", [launcher, python], "rucx's libucp"),
    }
    yield "The time for 512 scattered pages of each size, and a notification."
    yield from compare(rig, "pages.py", BATCHES, rivals)


def round_trip(rig: Rig) -> Iterator[str]:
    rivals = {}
    for mode in UCXX_MODES:
        settings = TUNING | {"UCXPY_PROGRESS_MODE": mode, "UCXPY_IFNAME": "lo"}
        python = with_settings(settings, client("ucxx") / "bin/python")
        # UCX's listeners need TCP. It still takes shared memory for messages where that is allowed.
        rivals[f"UCXX {mode}"] = Contender("ucxx", python, "UCX .*", helpers="self,tcp")
    # Streams allocate 256 KiB for each read, which malloc would otherwise map and unmap each time.
    heap = {"MALLOC_MMAP_THRESHOLD_": str(1 << 24), "MALLOC_TRIM_THRESHOLD_": str(1 << 25)}
    python = with_settings(heap, os.environ["RUCX_PYTHON"])
    for backend in ASYNCIO_BACKENDS:
        rivals[f"asyncio {backend}"] = Contender(backend, python, "Python .*")
    yield "The time for a whole round trip. asyncio's own are on TCP in both tables."
    yield from compare(rig, "round_trip.py", ROUND_TRIPS, rivals)
