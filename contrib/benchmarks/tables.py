"""Turns rounds into Markdown. A ratio compares costs with like cores, or else from one round."""

from collections.abc import Iterable, Sequence
from itertools import product
from statistics import geometric_mean, median

from rig import Case, Rounds, placed_alike


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def size_text(size: float) -> str:
    for unit, scale in (("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.4g} {unit}"
    return f"{size:g} B"


def time_text(ns: float) -> str:
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if ns >= scale:
            return f"{ns / scale:.2f} {unit}"
    return f"{ns:.1f} ns"


def cost(rounds: Rounds, name: str, case: Case) -> float:
    return median(costs[case] for costs in rounds[name])


def ratio(rounds: Rounds, rival: str, case: Case) -> float:
    """How many times our cost the rival's is."""
    return quotient(*([costs[case] for costs in rounds[name]] for name in (rival, "rucx")))


def quotient(above: Sequence[float], below: Sequence[float]) -> float:
    """The median ratio of two series of costs, each with one cost a round."""
    alike = [pair for pair in product(above, below) if placed_alike(*pair)]
    return median(one / other for one, other in alike or zip(above, below, strict=True))


def patterns(rounds: Rounds) -> dict[str, list[Case]]:
    """The cases of each pattern, by rising size."""
    grouped: dict[str, list[Case]] = {}
    for case in sorted(rounds["rucx"][0]):
        grouped.setdefault(case[0], []).append(case)
    return grouped


def comparison(rounds: Rounds) -> str:
    """Everyone's time for a message in each case, and our ratio to each rival."""
    rivals = list(rounds)[1:]
    rows = (
        [
            *(pattern, size_text(case[1])),
            *(time_text(cost(rounds, name, case)) for name in rounds),
            *(f"{ratio(rounds, rival, case):.2f}" for rival in rivals),
        ]
        for pattern, cases in patterns(rounds).items()
        for case in cases
    )
    return table(["Pattern", "Size", *rounds, *(f"Ratio to {rival}" for rival in rivals)], rows)


def summary(rounds: Rounds) -> str:
    """The geometric mean over sizes, and the worst size, for each pattern and rival."""
    rows = []
    for pattern, cases in patterns(rounds).items():
        for rival in list(rounds)[1:]:
            ratios = [(ratio(rounds, rival, case), case[1]) for case in cases]
            mean, (worst, size) = geometric_mean(each for each, _ in ratios), min(ratios)
            rows.append([pattern, rival, f"{mean:.2f}", f"{worst:.2f}", size_text(size)])
    return table(["Pattern", "Beside", "Geometric mean", "Worst ratio", "At"], rows)
