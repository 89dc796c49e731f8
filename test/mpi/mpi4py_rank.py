"""One rank of mpi4py's own test suite: `mpi4py_rank.py SUITE_FOLDER REPORT_FOLDER PATTERN...`.

It writes each test's outcome and the libucp that was loaded to REPORT_FOLDER/rank-N.json. A failure
aborts the job, because the other ranks would otherwise wait for this one for ever.
"""

import json
import re
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path

from mpi4py import MPI


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from flatten(test)
        else:
            yield test


def main(folder: Path, reports: Path, patterns: list[str]) -> None:
    sys.path.insert(0, str(folder))
    modules = sorted(path.stem for pattern in patterns for path in folder.glob(pattern))
    suite = unittest.defaultTestLoader.loadTestsFromNames(modules)
    outcomes = {test.id(): "passed" for test in flatten(suite)}

    rank = MPI.COMM_WORLD.Get_rank()
    # Only rank 0 names each test as it starts, so that a hang shows where it is.
    result = unittest.TextTestRunner(verbosity=2 if rank == 0 else 0, failfast=True).run(suite)
    if not result.wasSuccessful():
        MPI.COMM_WORLD.Abort(1)

    outcomes |= {test.id(): "skipped" for test, _ in result.skipped}
    loaded = re.findall(r"/\S*/libucp\.so\S*", Path("/proc/self/maps").read_text())
    report = {"outcomes": outcomes, "libraries": sorted(set(loaded))}
    (reports / f"rank-{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
