"""The `sweep` part: one UCP program on both libraries at every size, so no threshold can hide."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import plot
from rig import HOST_TRANSPORTS, Costs, Library, Rig, Rounds, read_times, run
from tables import comparison, patterns, quotient, ratio, size_text, summary

# Powers of two up to 64 MiB, and the points half-way between.
SIZES = sorted({1 << power for power in range(27)} | {3 << power for power in range(25)})
# No size should be slower than this beside UCX.
FLOOR = 0.95
# From one size to the next, time may stay level or grow with the size. A cliff is a step that
# leaves that range by more than this factor.
CLIFF = 1.3


def measure(rig: Rig, transport: str, sizes: Sequence[int], library: Library) -> Costs:
    output = run([*library.on(transport), rig.build("sweep"), "--distances", rig.millis, *sizes])
    return read_times(library.confirm(output))


def findings(rounds: Rounds) -> Iterator[str]:
    for pattern, cases in patterns(rounds).items():
        slow = [size_text(case[1]) for case in cases if ratio(rounds, "UCX", case) < FLOOR]
        cliffs = []
        for small, large in pairwise(cases):
            step = quotient(*([costs[case] for costs in rounds["rucx"]] for case in (large, small)))
            if not 1 / CLIFF <= step <= CLIFF * large[1] / small[1]:
                cliffs.append(f"{size_text(small[1])} to {size_text(large[1])} ({step:.2f} times)")
        yield f"- {pattern}, sizes under {FLOOR}: {', '.join(slow) or 'none'}"
        yield f"- {pattern}, cliffs: {', '.join(cliffs) or 'none'}"


def sweep(rig: Rig, transports: Sequence[str] = HOST_TRANSPORTS) -> Iterator[str]:
    curves = {}
    for transport in transports:
        rounds = rig.beside_ucx(partial(measure, rig, transport, rig.sizes(SIZES)))
        yield f"### {transport}"
        yield comparison(rounds)
        yield summary(rounds)
        yield "\n".join(findings(rounds))
        for pattern, cases in patterns(rounds).items():
            curves[f"{transport} {pattern}"] = {
                case[1]: ratio(rounds, "UCX", case) for case in cases
            }
    name = "sweep.svg" if len(transports) > 1 else f"sweep-{transports[0]}.svg"
    (rig.out / name).write_text(plot.draw(curves))
    yield f"![Ratio to UCX by message size]({name})"
