"""The `mpi`, `crowd` and `netpipe` parts: Open MPI on rucx, on UCX and on its own shared memory.

Each job is left one way between its ranks, so it fails rather than fall back on another.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from rig import BenchError, Command, Costs, Library, Rig, pinned, read_times, run
from tables import comparison, summary

SIZES = [1 << power for power in range(25)]
# NetPIPE takes one count of repeats for a whole run, so small and large sizes get a run each.
NETPIPE_RUNS = ((1, 32 << 10, 1000), (64 << 10, 8 << 20, 15))

ON_UCP = {"pml": "ucx", "btl": "self", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
ON_ITS_OWN = {"pml": "ob1", "btl": "self,vader"}
ALWAYS = {"oob_tcp_if_include": "lo", "osc": "sm"}


def launch(
    rig: Rig,
    library: Library | None,
    program: Command,
    crowded: bool = False,
    preloads: Sequence[Path] = (),
) -> str:
    """Runs two ranks on a library, or with `None` on Open MPI's own shared memory.

    Ranks that are `crowded` share one core, and yield it when they are idle.
    """
    command = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    command += ["--mca", "mpi_yield_when_idle", str(int(crowded))]
    for name, value in (ALWAYS | (ON_UCP if library else ON_ITS_OWN)).items():
        command += ["--mca", name, value]
    rank = library.on("shm", preloads) if library else []
    if library == rig.rucx:
        rank.append(f"UCX_STATS_DEST=file:{rig.scratch}/stats.%p")
    sides = (0, 0) if crowded else (0, 1)
    first, second = (["-np", "1", *pinned(side), *rank, *program] for side in sides)
    output = run([*command, *first, ":", *second])

    reports = list(rig.scratch.glob("stats.*"))
    for report in reports:
        report.unlink()
    if "cannot be preloaded" in output or (library == rig.rucx and len(reports) != 2):
        raise BenchError(f"the job did not run on the library that it was given:\n{output}")
    return output


def compare(rig: Rig, measure: Callable[[Library | None], Costs]) -> Iterator[str]:
    libraries = {"rucx": rig.rucx, "UCX": rig.ucx, "Open MPI's own": None}
    rounds = rig.take_turns({name: partial(measure, each) for name, each in libraries.items()})
    yield comparison(rounds)
    yield summary(rounds)


def mpi(rig: Rig, crowded: bool = False) -> Iterator[str]:
    options: Command = [*([] if crowded else ["--distances"]), 2 * rig.millis, *rig.sizes(SIZES)]
    program: Command = [rig.build("fresh", "mpicc.openmpi"), *options]
    return compare(rig, lambda library: read_times(launch(rig, library, program, crowded)))


def netpipe(rig: Rig) -> Iterator[str]:
    results = rig.scratch / "netpipe"
    wanted = rig.sizes([size for size in SIZES if size <= NETPIPE_RUNS[-1][1]])

    def measure(library: Library | None) -> Costs:
        costs: Costs = {}
        for low, high, repeats in NETPIPE_RUNS:
            if not (sizes := [size for size in wanted if low <= size <= high]):
                continue
            options: Command = ["-l", sizes[0], "-u", sizes[-1], "-n", rig.repeats(repeats)]
            launch(rig, library, ["NPopenmpi", "-p", 0, *options, "-o", results])
            for line in results.read_text().splitlines():
                # The rate, in units of 2^20 bits a second, has more digits than the time has.
                size, rate, _ = line.split()
                costs["ping-pong", int(size)] = 8e9 * int(size) / (float(rate) * 2**20)
        return costs

    return compare(rig, measure)
