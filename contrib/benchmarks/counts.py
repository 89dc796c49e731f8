"""The `counts` part: holds the small-message path to instruction and system-call limits.

Nothing here is timed, so it gives the same verdict on a busy machine. The limits are for the
release build.
"""

import re
from collections.abc import Iterator

from rig import BenchError, Rig, run
from tables import table

# Instructions per 8-byte message on shared memory, inside each call and all that it calls.
MAX_INSTRUCTIONS = {"ucp_tag_send_nbx": 130, "ucp_tag_recv_nbx": 100, "ucp_worker_progress": 270}
# The same from post to free, with the program's own loop.
MAX_WHOLE_PATH = 517
# What another case of `paths` may cost, as a multiple of that.
MAX_RATIOS = {"listener": ("after a listener", 1.05), "multi": ("in multi-thread mode", 1.35)}
# A message needs none. This leaves room for the look at its sockets that a worker takes at times.
MAX_SHM_CALLS_PER_MESSAGE = 0.01
# The sender's and the receiver's together.
MAX_TCP_CALLS_PER_BURST = 8

MESSAGES = 20_000
BURSTS, BURST_LENGTH = 200, 64


def profile(rig: Rig, program: str, argument: str) -> str:
    """Callgrind's record of the program's steady state."""
    record = rig.scratch / f"callgrind-{program}-{argument}"
    callgrind = ["valgrind", "--tool=callgrind", "--compress-strings=no"]
    options = [f"--callgrind-out-file={record}", str(rig.build(program)), str(MESSAGES), argument]
    rig.rucx.confirm(run([*rig.rucx.on("shm"), *callgrind, *options]))
    return record.with_suffix(".1").read_text()


def whole_path(rig: Rig, case: str) -> float:
    """The instructions per message of both workers and of the loop that drives them."""
    # Its other total keeps some costs from before the steady state.
    totals = re.findall(r"^summary: (\d+)$", profile(rig, "paths", case), re.MULTILINE)
    if len(totals) != 1 or int(totals[0]) < MESSAGES:
        raise BenchError(f"callgrind gave no total for the case '{case}'")
    return int(totals[0]) / MESSAGES


def instructions(rig: Rig) -> dict[str, float]:
    # Each call site has a count, and then its inclusive cost.
    dump = profile(rig, "counts", "1")
    counted = {}
    for function in MAX_INSTRUCTIONS:
        sites = re.findall(rf"^cfn={function}\ncalls=(\d+) .*\n\S+ (\d+)$", dump, re.MULTILINE)
        if sum(int(calls) for calls, _ in sites) < MESSAGES:
            raise BenchError(f"callgrind saw fewer calls of {function} than there were messages")
        counted[function] = sum(int(cost) for _, cost in sites) / MESSAGES
    return counted


def system_calls(rig: Rig, transport: str, bursts: int, length: int) -> float:
    """How many the application's thread makes per burst."""
    trace = rig.scratch / "strace"
    strace = ["strace", "-o", str(trace), *rig.rucx.on(transport)]
    rig.rucx.confirm(run([*strace, rig.build("counts"), bursts, length]))
    lines = trace.read_text().splitlines()
    begin, end = (number for number, line in enumerate(lines) if '"steady state"' in line)
    return (end - begin - 1) / bursts


def counts(rig: Rig) -> Iterator[str]:
    rows: list[tuple[str, float, float]] = [
        (f"Instructions in `{function}` per message, shm", count, MAX_INSTRUCTIONS[function])
        for function, count in instructions(rig).items()
    ]
    plain = whole_path(rig, "plain")
    rows.append(("Instructions from post to free, shm", plain, MAX_WHOLE_PATH))
    for case, (what, limit) in MAX_RATIOS.items():
        rows.append((f"The same {what}, as a multiple", whole_path(rig, case) / plain, limit))
    on_shm = system_calls(rig, "shm", MESSAGES, 1)
    on_tcp = system_calls(rig, "tcp", BURSTS, BURST_LENGTH)
    rows.append(("System calls per message, shm", on_shm, MAX_SHM_CALLS_PER_MESSAGE))
    rows.append((f"System calls per burst of {BURST_LENGTH}, tcp", on_tcp, MAX_TCP_CALLS_PER_BURST))
    cells = ([what, f"{count:.4g}", f"{limit:g}"] for what, count, limit in rows)
    yield table(["With 8-byte messages", "Count", "Limit"], cells)
    if over := [what for what, count, limit in rows if count > limit]:
        raise BenchError(f"over the limit: {'; '.join(over)}")
