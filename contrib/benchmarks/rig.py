"""Builds and runs the benchmark programs on a chosen library, and has contenders take turns.

A program that fails, hangs or ran on another library than the one asked for gives no figure.
"""

import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

HERE = Path(__file__).resolve().parent
TIMEOUT_SECONDS = 120
DEFAULT_MILLIS = 12.0
HOST_TRANSPORTS = ("shm", "tcp")
UCX_TUNING = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}

Command = Sequence[str | Path | float]
# A pattern's name, and a size in bytes.
Case = tuple[str, int]
# What each case cost in one round: nanoseconds, unless the case says otherwise. Less is better.
Costs = dict[Case, float]
# Each contender's rounds, by its name. The first is rucx.
Rounds = dict[str, list[Costs]]


class Placed(float):
    """A cost, with the nanoseconds that a cache line took between the cores meanwhile, or 0."""

    distance: float

    def __new__(cls, cost: float, distance: float) -> "Placed":
        placed = super().__new__(cls, cost)
        placed.distance = distance
        return placed


def placed_alike(one: float, other: float) -> bool:
    """Whether two costs are known to have been taken with the cores about as far apart."""
    if not (isinstance(one, Placed) and isinstance(other, Placed)):
        return False
    near, far = sorted((one.distance, other.distance))
    return far < 1.4 * near


class BenchError(Exception):
    """A measurement could not be taken, or broke a limit."""


@dataclass(frozen=True)
class Library:
    """An installed libucp, with the settings that it runs on."""

    name: str
    prefix: Path
    tuning: Mapping[str, str]

    def on(self, transport: str, preloads: Sequence[Path] = ()) -> list[str]:
        """The start of a command that runs on this library, with one transport between peers."""
        own = (self.prefix / f"lib/lib{name}.so.0" for name in ("ucp", "ucs", "uct", "ucm"))
        settings = {
            # Only a preload beats an RPATH.
            "LD_PRELOAD": ":".join(map(str, (*own, *preloads))),
            "UCX_TLS": f"{transport},self",
            "UCX_NET_DEVICES": "lo" if transport in HOST_TRANSPORTS else "rxe0:1",
            **self.tuning,
        }
        return ["env", *(f"{name}={value}" for name, value in settings.items())]

    def confirm(self, output: str) -> str:
        """Passes on the output of one of our programs, if it says that it ran on this library."""
        if f"library {self.prefix}/lib/libucp.so.0" not in output.splitlines():
            raise BenchError(f"a program did not run to its end on {self.name}:\n{output}")
        return output


@dataclass(frozen=True)
class Rig:
    """What one run of the benchmarks was asked for."""

    rucx: Library
    rounds: int
    millis: float
    size_range: tuple[int, int]
    out: Path
    scratch: Path

    @property
    def ucx(self) -> Library:
        return Library("UCX", Path(os.environ["RUCX_UCX_PREFIX"]).resolve(), UCX_TUNING)

    def sizes(self, candidates: Sequence[int]) -> list[int]:
        low, high = self.size_range
        if chosen := [size for size in candidates if low <= size <= high]:
            return chosen
        raise BenchError(f"none of this part's sizes is between {low} and {high} bytes")

    def repeats(self, usual: int) -> int:
        """A count for a program that cannot be given a time, scaled as the time is."""
        return max(2, round(usual * self.millis / DEFAULT_MILLIS))

    def build(self, name: str, compiler: str = "gcc") -> Path:
        program, prefix = self.scratch / name, self.rucx.prefix
        if not program.exists():
            flags = ["-O3", "-Wall", "-Wextra", f"-I{prefix}/include", f"-L{prefix}/lib"]
            libraries = ["-Wl,--as-needed", "-l:libucp.so.0", "-l:libucs.so.0", "-ldl"]
            run([compiler, *flags, HERE / f"programs/{name}.c", "-o", program, *libraries])
        return program

    def turns(self, names: Sequence[str]) -> Iterator[str]:
        """Each name once a round. The order rotates, so that nobody always goes first."""
        for number in range(self.rounds):
            for place in range(len(names)):
                yield names[(number + place) % len(names)]

    def take_turns(self, contenders: Mapping[str, Callable[[], Costs]]) -> Rounds:
        rounds: Rounds = {name: [] for name in contenders}
        for name in self.turns(list(contenders)):
            rounds[name].append(contenders[name]())
        return rounds

    def beside_ucx(self, measure: Callable[[Library], Costs]) -> Rounds:
        return self.take_turns(
            {"rucx": lambda: measure(self.rucx), "UCX": lambda: measure(self.ucx)}
        )


def pinned(side: int) -> list[str]:
    """The start of a command that runs on the first (0) or second (1) core that we may use."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise BenchError("two cores are needed")
    return ["taskset", "-c", str(cores[side])]


@contextmanager
def started(command: Command, timeout: float = TIMEOUT_SECONDS) -> Iterator[Callable[[], str]]:
    """Starts a command, and gives a function that waits for its output. No process outlives it."""
    words = [str(word) for word in command]
    with TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )

        def wait() -> str:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            log.seek(0)
            output, status = log.read(), process.returncode
            if status != 0:
                fate = f"ran past {timeout} s" if status is None else f"ended with status {status}"
                raise BenchError(f"{' '.join(words)}\n{fate}:\n{output[-4000:]}")
            return output

        try:
            yield wait
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                process.wait()


def run(command: Command, timeout: float = TIMEOUT_SECONDS) -> str:
    with started(command, timeout) as wait:
        return wait()


def find(pattern: str, output: str) -> re.Match[str]:
    if match := re.search(pattern, output, re.MULTILINE):
        return match
    raise BenchError(f"nothing in this output matches {pattern}:\n{output}")


def read_times(output: str) -> Costs:
    """The results that one of our programs has printed."""
    find("^time ", output)
    lines = re.findall(r"^time (\S+) (\d+) (\S+) (\d+)$", output, re.MULTILINE)
    return {
        (pattern, int(size)): Placed(float(ns), float(distance))
        for pattern, size, ns, distance in lines
        if pattern != "warm-up"
    }
