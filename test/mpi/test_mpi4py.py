"""mpi4py's own tests pass and skip on rucx exactly as they do on UCX."""

from pathlib import Path

import pytest
from harness import HOST_TRANSPORTS, MPICH, OPEN_MPI, Mpi
from mpi4py_suite import compare_with_ucx


@pytest.mark.parametrize("transport", HOST_TRANSPORTS)
@pytest.mark.parametrize("mpi", [OPEN_MPI, MPICH], ids=lambda mpi: mpi.name)
def test_point_to_point_collectives_and_threads(mpi: Mpi, transport: str, tmp_path: Path) -> None:
    compare_with_ucx(mpi, "messages", transport, tmp_path)


# Open MPI 4 fails these on UCX too.
@pytest.mark.parametrize("transport", HOST_TRANSPORTS)
def test_rma_on_mpich(transport: str, tmp_path: Path) -> None:
    compare_with_ucx(MPICH, "rma", transport, tmp_path)
