"""The `limits` and `startup` parts: what the machine allows, and what a process pays to begin."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from rig import HOST_TRANSPORTS, Costs, Library, Rig, find, read_times, run
from tables import cost, ratio, size_text, table, time_text

COPY_SIZES = (4 << 10, 64 << 10, 1 << 20, 8 << 20, 64 << 20)
STARTS_A_ROUND = 7
FIRST_MESSAGE, RESIDENT = ("start to first message", 8), ("resident memory", 8)


def limits(rig: Rig) -> Iterator[str]:
    program = rig.build("limits")
    rounds = rig.take_turns(
        {"machine": lambda: read_times(run([program, 10 * rig.millis, *COPY_SIZES]))}
    )
    ns = partial(cost, rounds, "machine")
    rows = [
        ["A cache line, from one core to the other", time_text(ns(("cache-line", 8)))],
        ["8 B over a bare TCP socket, half a round trip", time_text(ns(("socket", 8)))],
    ]
    for size in COPY_SIZES:
        rows.append([f"`memcpy` of {size_text(size)}", f"{size / ns(('memcpy', size)):.1f} GB/s"])
    yield table(["Limit", "Measured"], rows)


def start(rig: Rig, transport: str, library: Library) -> Costs:
    command = [*library.on(transport), str(rig.build("startup"))]
    outputs = (run([*command, time.monotonic_ns()]) for _ in range(rig.repeats(STARTS_A_ROUND)))
    found = [find(r"elapsed=(\d+) resident=(\d+)", library.confirm(each)) for each in outputs]
    return {
        FIRST_MESSAGE: median(int(each[1]) for each in found),
        RESIDENT: median(int(each[2]) for each in found),
    }


def startup(rig: Rig) -> Iterator[str]:
    rows = []
    for transport in HOST_TRANSPORTS:
        rounds = rig.beside_ucx(partial(start, rig, transport))
        for case, text in ((FIRST_MESSAGE, time_text), (RESIDENT, size_text)):
            costs = [text(cost(rounds, name, case)) for name in rounds]
            rows.append([transport, case[0], *costs, f"{ratio(rounds, 'UCX', case):.2f}"])
    yield table(["Transport", "Cost", "rucx", "UCX", "Ratio to UCX"], rows)
