"""The `guest` part: RC and UD beside UCX on Soft-RoCE, in one boot of the emulated guest.

The times are an emulator's and say nothing of a real card. The counts of verbs calls carry over.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise

from rig import HERE, Rig, Rounds, find, read_times, run
from tables import comparison, size_text, table

TRANSPORTS = ("rc_verbs", "ud_verbs")
SIZES = (8, 1 << 20)
# How much longer a loop runs in the guest than on the host.
SLOWDOWN = 20
TIMEOUT_SECONDS = 900
SEPARATOR = "== next run"


def verbs_calls(transport: str, output: str) -> Iterator[list[str]]:
    """The sender's work requests and doorbells per message, from the totals after each case."""
    names = ("messages", "counts", "work_requests", "doorbells")
    for before, after in pairwise(re.split(r"^time ", output, flags=re.MULTILINE)[1:]):
        messages, counts, *totals = (
            int(find(rf"\b{name}=(\d+)", after)[1]) - int(find(rf"\b{name}=(\d+)", before)[1])
            for name in names
        )
        # Before each batch the program sends its count, in a small message of its own.
        calls = [total - counts for total in totals]
        pattern, size = after.split()[:2]
        yield [transport, pattern, size_text(int(size)), *(f"{n / messages:.2f}" for n in calls)]


def guest(rig: Rig, transports: Sequence[str] = TRANSPORTS) -> Iterator[str]:
    libraries = {"rucx": rig.rucx, "UCX": rig.ucx}
    runs = [(transport, name) for transport in transports for name in rig.turns(list(libraries))]
    lines = []
    for transport, name in runs:
        counters = ["--counters"] if name == "rucx" else []
        # UCX connects its RC queue pairs over UD, and `:aux` allows that use alone.
        allowed = "rc_verbs,ud_verbs:aux" if (name, transport) == ("UCX", "rc_verbs") else transport
        program = [rig.build("sweep"), *counters, SLOWDOWN * rig.millis, *SIZES]
        command = shlex.join(map(str, [*libraries[name].on(allowed), *program]))
        lines += [f"echo {SEPARATOR}", f"timeout 60 {command}"]
    output = run([HERE.parent / "guest", "sh", "-ec", "\n".join(lines)], TIMEOUT_SECONDS)

    rounds: dict[str, Rounds] = {each: {name: [] for name in libraries} for each in transports}
    calls = {}
    for (transport, name), text in zip(runs, output.split(SEPARATOR)[1:], strict=True):
        rounds[transport][name].append(read_times(libraries[name].confirm(text)))
        if name == "rucx":
            calls[transport] = list(verbs_calls(transport, text))
    for transport in transports:
        yield f"### {transport}, emulated"
        yield comparison(rounds[transport])
    yield "### What the sender asks of the device per message, on rucx"
    header = ["Transport", "Pattern", "Size", "Work requests", "Doorbells"]
    yield table(header, (row for rows in calls.values() for row in rows))
