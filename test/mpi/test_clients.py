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
    execute,
    only,
    open_mpi_launcher,
    run_mpi,
    run_on_rucx,
)
from mpi4py_suite import PARTS, compare_with_ucx

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("transport", HOST_TRANSPORTS)]


def open_mpi_5() -> Mpi:
    prefix = Path(os.environ["RUCX_OPEN_MPI_5"])
    # Not `sm`, which would take the allocated windows.
    mpirun = open_mpi_launcher(prefix / "bin/mpirun", interface="veth0", osc="ucx")
    # Its launcher will not start with only the loopback interface, so it gets a private one.
    launcher = [HERE / "two-hosts", *mpirun]
    return Mpi("openmpi5", launcher, f"{prefix}/lib/libmpi.so.40")


@pytest.mark.parametrize("part", PARTS)
def test_mpi4py_on_open_mpi_5(part: str, transport: str, tmp_path: Path) -> None:
    compare_with_ucx(open_mpi_5(), part, transport, tmp_path)


@pytest.mark.parametrize("case", ["send", "receive", "flush", "lock"])
def test_open_mpi_5_finishes_while_a_rank_computes(
    case: str, transport: str, tmp_path: Path
) -> None:
    prefix, program = Path(os.environ["RUCX_OPEN_MPI_5"]), tmp_path / "absent"
    compiler: Command = [prefix / "bin/mpicc", "-O2", HERE / "programs/absent.c", "-o", program]
    # Its wrapper would call conda's own compiler, which is not installed.
    execute(compiler, {"OMPI_CC": "gcc"}, tmp_path)
    job = run_mpi(open_mpi_5().launcher, [program, case], only(transport), tmp_path)
    job.assert_carried_all(transport)


def test_adios2_reads_from_a_writer_that_never_polls(transport: str, tmp_path: Path) -> None:
    python = os.environ["RUCX_ADIOS2_PYTHON"]
    # Its control plane listens on every interface, so it gets a private network.
    command: Command = [HERE / "two-hosts", RUCX_RUN, python, HERE / "programs/adios2_sst.py"]
    settings = {**only(transport), "CM_IP": "127.0.0.1", "ADIOS2_IP": "127.0.0.1"}
    job = run_on_rucx(command, settings, tmp_path, processes=2)
    # SST falls back on another data plane without a word, and then rucx would carry nothing.
    job.assert_carried_all(transport)


@pytest.mark.parametrize("program", ["ucxx_echo", "nixl_write"])
def test_python_client(program: str, transport: str, tmp_path: Path) -> None:
    command: Command = [
        RUCX_RUN,
        os.environ["RUCX_CLIENTS_PYTHON"],
        HERE / f"programs/{program}.py",
    ]
    job = run_on_rucx(command, only(transport), tmp_path, processes=2)
    job.assert_carried(transport, at_least=job.verified_bytes())
