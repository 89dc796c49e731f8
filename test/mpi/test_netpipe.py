"""Debian's NetPIPE, in its integrity mode, checks every byte at each size up to 1 MiB."""

import re
from collections.abc import Mapping
from pathlib import Path

import pytest
from harness import GUEST_TRANSPORTS, HOST_TRANSPORTS, MPICH, OPEN_MPI, Job, Mpi, only, run_mpi

REPEATS = 10
PROGRAMS = {OPEN_MPI: "NPopenmpi", MPICH: "NPmpich2"}


def check_integrity(mpi: Mpi, transport: str, folder: Path, settings: Mapping[str, str]) -> Job:
    program = [PROGRAMS[mpi], "-i", "-n", str(REPEATS), "-u", "1048576", "-o", "np.out"]
    job = run_mpi(mpi.launcher, program, {**only(transport), **settings}, folder)

    # The two ranks' lines can interleave, so the sizes come from the result file.
    sizes = [int(line.split()[0]) for line in (folder / "np.out").read_text().splitlines()]
    assert len(sizes) == 36
    assert len(re.findall("Integrity check passed", job.output)) == 36
    job.assert_carried(transport, at_least=2 * REPEATS * sum(sizes))
    return job


@pytest.mark.parametrize("transport", HOST_TRANSPORTS)
@pytest.mark.parametrize("mpi", [OPEN_MPI, MPICH], ids=lambda mpi: mpi.name)
def test_all_36_sizes_arrive_intact(mpi: Mpi, transport: str, tmp_path: Path) -> None:
    check_integrity(mpi, transport, tmp_path, {})


@pytest.mark.guest
@pytest.mark.parametrize("transport", GUEST_TRANSPORTS)
def test_all_36_sizes_arrive_intact_on_verbs(transport: str, tmp_path: Path) -> None:
    check_integrity(OPEN_MPI, transport, tmp_path, {})


@pytest.mark.guest
def test_all_36_sizes_arrive_intact_on_ud_with_5_percent_loss(tmp_path: Path) -> None:
    settings = {"UCX_UD_DROP_RATE": "0.05", "UCX_LOG_LEVEL": "info"}
    job = check_integrity(OPEN_MPI, "ud_verbs", tmp_path, settings)

    losses = re.findall(r"dropped (\d+) of (\d+) datagrams", job.output)
    assert len(losses) == 2
    for dropped, sent in losses:
        assert int(dropped) / int(sent) == pytest.approx(0.05, abs=0.015)
