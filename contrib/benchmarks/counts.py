"""The `counts` and `posting` parts: limits for small messages and idle workers, and a batch's cost.

Nothing here is timed, so it gives the same verdict on a busy machine. The limits are for the
release build.
"""

import os
import re
from collections.abc import Iterator

from rig import HOST_TRANSPORTS, BenchError, Rig, find, run
from tables import table

# Instructions per 8-byte message on shared memory, inside each call and all that it calls.
MAX_INSTRUCTIONS = {"ucp_tag_send_nbx": 131.5, "ucp_tag_recv_nbx": 80.5, "ucp_worker_progress": 233}
# The same from post to free, with the program's own loop.
MAX_WHOLE_PATH = 517
# What another case of `paths` may cost, as a multiple of that.
MAX_RATIOS = {"listener": ("after a listener", 1.05), "multi": ("in multi-thread mode", 1.35)}
# A message needs none. This leaves room for the look at its sockets that a worker takes at times.
MAX_SHM_CALLS_PER_MESSAGE = 0.01
# The sender's and the receiver's together.
MAX_TCP_CALLS_PER_BURST = 8
# What a polling worker calls for itself. Any other system call is taken to be for the stand-in.
POLLING_CALLS = {"shm": {"sched_yield"}, "tcp": {"sched_yield", "epoll_wait", "recvfrom"}}
# In IDLE_SECONDS. TCP's are those of the timer that checks whether peers are alive.
MAX_WAKE_UPS = {"shm": 0, "tcp": 2}

# In the batch whose instructions are counted.
PAGES = 10_000

# Under a tracer a worker seems to be away at random moments. It takes the lock all the same.
NO_THREAD = "UCX_STAND_IN=n"

MESSAGES = 20_000
BURSTS, BURST_LENGTH = 200, 64
IDLE_SECONDS = 6
# The stand-in looks at a worker every 4 ms or sooner, so each spell has several looks.
SPELLS, SPELL_MILLIS = 25, 20

# What was counted, the count, and its limit.
Row = tuple[str, float, float]


def profile(rig: Rig, program: str, argument: str) -> str:
    """Callgrind's record of the steady state, on the application's thread alone."""
    record = rig.scratch / f"callgrind-{program}-{argument}"
    callgrind = ["valgrind", "--tool=callgrind", "--compress-strings=no", "--separate-threads=yes"]
    options = [f"--callgrind-out-file={record}", str(rig.build(program)), str(MESSAGES), argument]
    rig.rucx.confirm(run([*rig.rucx.on("shm"), NO_THREAD, *callgrind, *options]))
    # The first dump, of the first thread.
    return record.with_suffix(".1-01").read_text()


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
    strace = ["strace", "-o", str(trace), *rig.rucx.on(transport), NO_THREAD]
    rig.rucx.confirm(run([*strace, rig.build("counts"), bursts, length]))
    lines = trace.read_text().splitlines()
    begin, end = (number for number, line in enumerate(lines) if '"steady state"' in line)
    return (end - begin - 1) / bursts


def calls_for_stand_in(rig: Rig, transport: str) -> int:
    """How many a polling worker makes in its quietest spell.

    A worker that loses its core for long enough is away, and pays to come back. That spoils some
    spells on a busy machine, but a cost of polling would show in all.
    """
    trace = rig.scratch / "strace"
    strace = ["strace", "-o", str(trace), *rig.rucx.on(transport)]
    rig.rucx.confirm(run([*strace, rig.build("idle"), "polls", SPELLS, SPELL_MILLIS]))
    spells = re.split(r'^.*"spell".*\n', trace.read_text(), flags=re.MULTILINE)[1::2]
    if len(spells) != SPELLS:
        raise BenchError(f"strace saw {len(spells)} of {SPELLS} spells of polling")
    return min(
        sum(line.partition("(")[0] not in POLLING_CALLS[transport] for line in spell.splitlines())
        for spell in spells
    )


def wake_ups(rig: Rig, transport: str) -> int:
    """How often the library's threads wake while a connected worker makes no call."""
    output = run([*rig.rucx.on(transport), rig.build("idle"), "sleeps", 1 + IDLE_SECONDS, 1000])
    seconds = re.findall(r"^woke (\d+)$", rig.rucx.confirm(output), re.MULTILINE)
    if len(seconds) != 1 + IDLE_SECONDS:
        raise BenchError(f"wake-ups were not counted for each second:\n{output}")
    # In the first, the stand-in finds the worker away.
    return sum(map(int, seconds[1:]))


def idle_rows(rig: Rig) -> Iterator[Row]:
    for transport in HOST_TRANSPORTS:
        what = f"System calls for the stand-in in {SPELL_MILLIS} ms of polling, {transport}"
        yield what, calls_for_stand_in(rig, transport), 0
    for transport, limit in MAX_WAKE_UPS.items():
        what = f"Wake-ups in {IDLE_SECONDS} s without a call, {transport}"
        yield what, wake_ups(rig, transport), limit


def message_rows(rig: Rig) -> list[Row]:
    rows: list[Row] = [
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
    return rows


def counts(rig: Rig) -> Iterator[str]:
    over = []
    for title, count_rows in (("With 8-byte messages", message_rows), ("When idle", idle_rows)):
        rows = list(count_rows(rig))
        cells = ([what, f"{count:.4g}", f"{limit:g}"] for what, count, limit in rows)
        yield table([title, "Count", "Limit"], cells)
        over += [what for what, count, limit in rows if count > limit]
    if over:
        raise BenchError(f"over the limit: {'; '.join(over)}")


def posting(rig: Rig) -> Iterator[str]:
    """The instructions per page of a batch, apart from those of `memcpy`."""
    record, rows = rig.scratch / "callgrind-posting", []
    for transport, memory in (("sm", "allocated"), ("sm", "mapped"), ("tcp", "mapped")):
        counts = []
        for step in ("check", "post"):
            callgrind = ["valgrind", "--tool=callgrind", f"--toggle-collect=posting::{step}"]
            program = [os.environ["RUCX_POSTING"], transport, memory, str(PAGES)]
            run([*callgrind, f"--callgrind-out-file={record}", *program])
            total = int(find(r"^summary: (\d+)$", record.read_text())[1])
            functions = run(["callgrind_annotate", "--auto=no", "--threshold=100", record])
            copies = re.findall(r"^ *([\d,]+) .*:__mem(?:cpy|move)", functions, re.MULTILINE)
            counts.append((total - sum(int(it.replace(",", "")) for it in copies)) / PAGES)
        rows.append([f"{transport}, {memory}", *(f"{count:.1f}" for count in counts)])
    yield table([f"Instructions a page, of {PAGES}", "To check", "To post"], rows)
