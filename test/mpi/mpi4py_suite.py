"""Runs a part of mpi4py's own test suite on UCX and on rucx, and compares the outcomes."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

from harness import BUILT, HERE, PREFIX, RUCX_RUN, Command, Mpi, execute, only, run_mpi

# Each part's modules, and how many tests they hold.
PARTS = {
    "messages": (["test_p2p_*.py", "test_cco_*.py", "test_threads.py"], 706),
    "rma": (["test_rma.py", "test_rma_nb.py", "test_win.py"], 150),
}


def read_outcomes(folder: Path, prefix: Path) -> list[dict[str, str]]:
    """Each rank's outcomes, once it is known that its only libucp was the one under `prefix`."""
    reports = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    for report in reports:
        assert report["libraries"] == [str((prefix / "lib/libucp.so.0").resolve())]
    return [report["outcomes"] for report in reports]


def compare_with_ucx(mpi: Mpi, part: str, transport: str, folder: Path) -> None:
    modules, size = PARTS[part]
    settings = {**only(transport), "MPI4PY_LIBMPI": mpi.library, "LD_LIBRARY_PATH": str(BUILT)}
    suite = os.environ["RUCX_MPI4PY_TESTS"]
    program: Command = [sys.executable, HERE / "mpi4py_rank.py", suite, ".", *modules]
    ours, theirs = folder / "rucx", folder / "ucx"
    ours.mkdir()
    theirs.mkdir()

    job = run_mpi(mpi.launcher, program, settings, ours)
    job.assert_carried(transport, at_least=10_000)

    # The same settings from rucx-run, but UCX's libraries.
    ucx = Path(os.environ["RUCX_UCX_PREFIX"])
    preload = ":".join(f"{ucx}/lib/lib{name}.so.0" for name in ("ucp", "ucs", "uct", "ucm"))
    on_ucx: Command = [RUCX_RUN, "env", f"LD_LIBRARY_PATH={BUILT}", f"LD_PRELOAD={preload}"]
    execute([*mpi.launcher, "-np", "2", *on_ucx, *program], settings, theirs)

    outcomes = read_outcomes(ours, PREFIX)
    assert outcomes == read_outcomes(theirs, ucx)
    counts = Counter(outcomes[0].values())
    print(f"{mpi.name} {part} {transport}: {dict(counts)}")
    assert counts.total() == size
    assert counts["passed"] > counts["skipped"]
