"""Clients built for UCX 1.22 and too large to fetch on every run. contrib/clients installs them."""

import os
from pathlib import Path

import pytest
from harness import (
    HERE,
    HOST_TRANSPORTS,
    RUCX_RUN,
    Command,
    Mpi,
    only,
    open_mpi_launcher,
    run_on_rucx,
)
from mpi4py_suite import PARTS, compare_with_ucx

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("transport", HOST_TRANSPORTS)]


@pytest.mark.parametrize("part", PARTS)
def test_mpi4py_on_open_mpi_5(part: str, transport: str, tmp_path: Path) -> None:
    prefix = Path(os.environ["RUCX_OPEN_MPI_5"])
    # Not `sm`, which would take the allocated windows.
    mpirun = open_mpi_launcher(prefix / "bin/mpirun", interface="veth0", osc="ucx")
    # Its launcher will not start with only the loopback interface, so it gets a private one.
    launcher = [HERE / "two-hosts", *mpirun]
    mpi = Mpi("openmpi5", launcher, f"{prefix}/lib/libmpi.so.40")
    compare_with_ucx(mpi, part, transport, tmp_path)


@pytest.mark.parametrize("program", ["ucxx_echo", "nixl_write"])
def test_python_client(program: str, transport: str, tmp_path: Path) -> None:
    command: Command = [
        RUCX_RUN,
        os.environ["RUCX_CLIENTS_PYTHON"],
        HERE / f"programs/{program}.py",
    ]
    job = run_on_rucx(command, only(transport), tmp_path, processes=2)
    job.assert_carried(transport, at_least=job.verified_bytes())
