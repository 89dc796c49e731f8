"""The `pages` and `asyncio` parts: the Python package beside NIXL, UCXX and asyncio's streams.

Each program gets a network of its own that has only loopback, and says which library it has loaded.
"""

import os
from collections.abc import Iterator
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
from tables import comparison

LOOPBACK_ONLY: Command = (
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
)
BATCHES, ROUND_TRIPS = 15, 3000
# UCXX's default is a progress thread, which would share the core. It has the best of these.
UCXX_MODES = ("polling", "blocking")


@dataclass
class Contender:
    """How to run a program on one library."""

    backend: str
    interpreter: Command
    # A pattern for the program's account of its library, and that account.
    expected: str
    library: str = ""

    def measure(self, program: str, transports: str, repeats: int) -> Costs:
        settings = {"UCX_TLS": transports, "UCX_NET_DEVICES": "lo", "OPENBLAS_NUM_THREADS": "1"}
        environment = ["env", *(f"{name}={value}" for name, value in settings.items())]
        arguments: Command = ["-B", HERE / "programs" / program, self.backend, repeats]
        output = run([*LOOPBACK_ONLY, *environment, *self.interpreter, *arguments])
        self.library = find(rf"^library ({self.expected})$", output)[1]
        return read_times(output)


def ours() -> Contender:
    return Contender("rucx", [os.environ["RUCX_PYTHON"]], "rucx .*")


def client(name: str) -> Path:
    return Path(os.environ["RUCX_CLIENTS"]) / name / "bin/python"


def tuned(*command: str | Path) -> Command:
    return ["env", *(f"{name}={value}" for name, value in UCX_TUNING.items()), *command]


def libraries(contenders: dict[str, Contender]) -> str:
    return "\n".join(f"- {name}: {each.library}" for name, each in contenders.items())


def pages(rig: Rig) -> Iterator[str]:
    launcher = rig.rucx.prefix / "bin/rucx-run"
    if not launcher.exists():
        raise BenchError(f"{launcher} is missing")
    contenders = {
        "rucx": ours(),
        "NIXL on UCX": Contender("nixl", tuned(client("nixl")), r"UCX 1\.22\.\S+"),
        "NIXL on rucx": Contender("nixl", [launcher, client("nixl")], "rucx's libucp"),
    }
    yield "The time for 512 scattered pages of each size, and a notification."
    for transport in HOST_TRANSPORTS:
        measure = partial(
            Contender.measure,
            program="pages.py",
            transports=f"{transport},self",
            repeats=rig.repeats(BATCHES),
        )
        yield f"### {transport}"
        yield comparison(
            rig.take_turns({name: partial(measure, each) for name, each in contenders.items()})
        )
    yield libraries(contenders)


def round_trip(rig: Rig) -> Iterator[str]:
    contenders = {"rucx": ours()}
    for mode in UCXX_MODES:
        interpreter = tuned(f"UCXPY_PROGRESS_MODE={mode}", "UCXPY_IFNAME=lo", client("ucxx"))
        contenders[f"UCXX, {mode}"] = Contender("ucxx", interpreter, "UCX .*")
    contenders["asyncio"] = Contender("streams", [os.environ["RUCX_PYTHON"]], "Python .*")
    yield "The time for a whole round trip. asyncio's streams are on TCP in both tables."
    for transport in HOST_TRANSPORTS:
        measure = partial(
            Contender.measure,
            program="round_trip.py",
            transports=f"{transport},self",
            repeats=rig.repeats(ROUND_TRIPS),
        )
        yield f"### {transport}"
        yield comparison(
            rig.take_turns({name: partial(measure, each) for name, each in contenders.items()})
        )
    yield libraries(contenders)
