"""The `overlap` part: how much of a transfer hides behind 3 ms of computation.

One process computes between its post and its wait, and its peer only waits. The hidden share is
1 - (both together - the computation alone) / the transfer alone.

Neither process is pinned. rucx's stand-in thread keeps to the cores of its process, so a process
that is pinned to one has none to spare. On a machine with two cores, the stand-in and the peer
share the second. A peer that polls never leaves it idle, so one that sleeps is measured too.
"""

import os
from collections.abc import Iterator
from functools import partial
from itertools import product
from statistics import median

from rig import HOST_TRANSPORTS, BenchError, Costs, Library, Rig, read_times, run
from tables import cost, size_text, table, time_text

SIZE = 4 << 20
REPEATS = 41
ROLES = {"sender": "the sender", "receiver": "the receiver", "target": "the target of a get"}


def measure(rig: Rig, transport: str, waiting: str, library: Library) -> Costs:
    command = [*library.on(transport), str(rig.build("overlap")), waiting]
    return read_times(library.confirm(run([*command, rig.repeats(REPEATS), SIZE])))


def hidden(costs: Costs, role: str) -> float:
    """Below 0 if the two take longer together than one after the other."""
    exposed = costs[f"{role}:both", SIZE] - costs[f"{role}:computation", SIZE]
    return 1 - exposed / costs[f"{role}:transfer", SIZE]


def overlap(rig: Rig) -> Iterator[str]:
    cores = len(os.sched_getaffinity(0))
    if cores < 2:
        raise BenchError("two cores are needed")
    rows = []
    for transport, waiting in product(HOST_TRANSPORTS, ("polls", "sleeps")):
        rounds = rig.beside_ucx(partial(measure, rig, transport, waiting))
        for role, who in ROLES.items():
            shares = (median(hidden(costs, role) for costs in rounds[name]) for name in rounds)
            alone = (cost(rounds, name, (f"{role}:transfer", SIZE)) for name in rounds)
            cells = [*(f"{share:.0%}" for share in shares), *map(time_text, alone)]
            rows.append([transport, who, waiting, *cells])
    yield f"Transfers of {size_text(SIZE)}, with both processes free to use {cores} cores."
    figures = ["Hidden, rucx", "Hidden, UCX", "Alone, rucx", "Alone, UCX"]
    yield table(["Transport", "Who computes", "Its peer", *figures], rows)
