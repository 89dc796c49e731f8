"""Runs the parts that contrib/bench was asked for. One that fails does not stop the others."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import applications
import counts
import guest
import machine
import open_mpi
import overlap
import python_parts
import sweep
from rig import DEFAULT_MILLIS, HOST_TRANSPORTS, BenchError, Library, Rig

import tools

# A part yields its Markdown a block at a time.
PARTS: dict[str, Callable[[Rig], Iterator[str]]] = {
    "sweep": sweep.sweep,
    **{f"sweep:{each}": partial(sweep.sweep, transports=[each]) for each in HOST_TRANSPORTS},
    "mpi": open_mpi.mpi,
    "crowd": partial(open_mpi.mpi, crowded=True),
    "netpipe": open_mpi.netpipe,
    "hpcc": applications.hpcc,
    "lammps": applications.lammps,
    "overlap": overlap.overlap,
    "perftest": tools.perftest,
    "libfabric": tools.libfabric,
    "limits": machine.limits,
    "startup": machine.startup,
    "pages": python_parts.pages,
    "asyncio": python_parts.round_trip,
    "guest": guest.guest,
    **{f"guest:{each}": partial(guest.guest, transports=[each]) for each in guest.TRANSPORTS},
    "counts": counts.counts,
    "posting": counts.posting,
}


def size_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)([km]?):(\d+)([km]?)", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"'{text}' is not MIN:MAX, such as 4k:1m")
    shifts = {"": 0, "k": 10, "m": 20}
    return int(match[1]) << shifts[match[2]], int(match[3]) << shifts[match[4]]


def run_part(rig: Rig, name: str) -> bool:
    blocks = [f"## {name}"]
    print(blocks[0], end="\n\n", flush=True)
    try:
        for block in PARTS[name](rig):
            print(block, end="\n\n", flush=True)
            blocks.append(block)
    except BenchError as error:
        print(f"bench: {name} failed: {error}", file=sys.stderr)
        return False
    (rig.out / f"{name.replace(':', '-')}.md").write_text("\n\n".join(blocks) + "\n")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench", add_help=False, usage=argparse.SUPPRESS)
    parser.add_argument("--prefix", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--millis", type=float, default=DEFAULT_MILLIS)
    parser.add_argument("--sizes", type=size_range, default="1:64m")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    args = parser.parse_args()
    if args.rounds < 1 or not args.millis > 0:
        parser.error("--rounds and --millis must be positive")
    if inherited := [f"`{k}={v}`" for k, v in os.environ.items() if k.startswith("UCX_")]:
        print(f"From the environment, where a part does not set it: {', '.join(inherited)}\n")

    # Ends as an interrupt does, so that the programs under way are ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    args.out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch:
        rucx = Library("rucx", args.prefix.resolve(), {})
        rig = Rig(rucx, args.rounds, args.millis, args.sizes, args.out, Path(scratch))
        passed = [run_part(rig, name) for name in args.parts]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
