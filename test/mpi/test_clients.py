"""Clients built for UCX 1.22 and too large to fetch on every run. contrib/clients installs them."""

import re
from pathlib import Path

import pytest
from harness import (
    HERE,
    HOST_TRANSPORTS,
    LOOPBACK_ONLY,
    PREFIX,
    RUCX_RUN,
    Command,
    Mpi,
    execute,
    installed,
    only,
    open_mpi_launcher,
    run_mpi,
    run_on_rucx,
)
from mpi4py_suite import PARTS, compare_with_ucx

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("transport", HOST_TRANSPORTS)]


def open_mpi_5() -> Mpi:
    prefix = installed("openmpi-5")
    # Not `sm`, which would take the allocated windows.
    mpirun = open_mpi_launcher(prefix / "bin/mpirun", interface="veth0", osc="ucx")
    # Its launcher will not start with only the loopback interface, so it gets a private one.
    launcher = [HERE / "two-hosts", *mpirun]
    return Mpi("openmpi5", launcher, f"{prefix}/lib/libmpi.so.40")


def compiled_for_open_mpi_5(name: str, folder: Path, *flags: str) -> Path:
    mpicc, program = installed("openmpi-5/bin/mpicc"), folder / name
    # It would call conda's own compiler, which is not installed.
    compiler: Command = [mpicc, "-O2", HERE / f"programs/{name}.c", *flags, "-o", program]
    execute(compiler, {"OMPI_CC": "gcc"}, folder)
    return program


@pytest.mark.parametrize("part", PARTS)
def test_mpi4py_on_open_mpi_5(part: str, transport: str, tmp_path: Path) -> None:
    compare_with_ucx(open_mpi_5(), part, transport, tmp_path)


@pytest.mark.parametrize("case", ["send", "receive", "flush", "lock"])
def test_open_mpi_5_finishes_while_a_rank_computes(
    case: str, transport: str, tmp_path: Path
) -> None:
    program = compiled_for_open_mpi_5("absent", tmp_path)
    job = run_mpi(open_mpi_5().launcher, [program, case], only(transport), tmp_path)
    job.assert_carried_all(transport)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ucc_collectives(ranks: int, transport: str, tmp_path: Path) -> None:
    program = compiled_for_open_mpi_5("collectives", tmp_path)
    ucc = {"enable": "1", "priority": "100", "verbose": "3"}
    settings = {**only(transport), **{f"OMPI_MCA_coll_ucc_{key}": ucc[key] for key in ucc}}
    job = run_mpi(open_mpi_5().launcher, [program], settings, tmp_path, ranks)
    job.assert_carried_all(transport)
    # Open MPI falls back on its own collectives when UCC declines one.
    ran = set(re.findall(r"running ucc (\w+)", job.output))
    assert ran >= {"allgather", "allreduce", "alltoall", "barrier", "bcast", "ialltoall", "reduce"}
    assert "running fallback" not in job.output


def test_open_mpi_5_goes_on_without_its_uct_component(transport: str, tmp_path: Path) -> None:
    program = compiled_for_open_mpi_5("alltoall", tmp_path)
    # Its RPATH would give it UCX's libuct.
    rank: Command = [
        "env",
        f"LD_PRELOAD={PREFIX}/lib/libucp.so.0:{PREFIX}/lib/libuct.so.0",
        program,
    ]
    launcher = [("self,uct" if word == "self" else word) for word in open_mpi_5().launcher]
    job = run_mpi(launcher, rank, only(transport), tmp_path)
    job.assert_carried_all(transport)


def test_adios2_reads_from_a_writer_that_never_polls(transport: str, tmp_path: Path) -> None:
    python = installed("adios2/bin/python")
    # Its control plane listens on every interface, so it gets a private network.
    command: Command = [HERE / "two-hosts", RUCX_RUN, python, HERE / "programs/adios2_sst.py"]
    settings = {**only(transport), "CM_IP": "127.0.0.1", "ADIOS2_IP": "127.0.0.1"}
    job = run_on_rucx(command, settings, tmp_path, processes=2)
    # SST falls back on another data plane without a word, and then rucx would carry nothing.
    job.assert_carried_all(transport)


def test_nixl_writes_and_notifies(transport: str, tmp_path: Path) -> None:
    python, program = installed("nixl/bin/python"), HERE / "programs/nixl_write.py"
    command: Command = [*LOOPBACK_ONLY, RUCX_RUN, python, program]
    job = run_on_rucx(command, only(transport), tmp_path, processes=2)
    job.assert_carried(transport, at_least=job.verified_bytes())
