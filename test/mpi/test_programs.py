"""The programs in programs/, each of which checks every byte that it moves."""

from pathlib import Path

import pytest
from harness import (
    BUILT,
    GUEST_TRANSPORTS,
    HERE,
    HOST_TRANSPORTS,
    MPICH,
    OPEN_MPI,
    Command,
    Mpi,
    only,
    open_mpi_launcher,
    run_mpi,
)

ON_VERBS = [pytest.param(transport, marks=pytest.mark.guest) for transport in GUEST_TRANSPORTS]


@pytest.mark.parametrize("transport", [*HOST_TRANSPORTS, *ON_VERBS])
@pytest.mark.parametrize("mpi", [OPEN_MPI, MPICH], ids=lambda mpi: mpi.name)
def test_threads_send_put_and_get_at_once(mpi: Mpi, transport: str, tmp_path: Path) -> None:
    job = run_mpi(mpi.launcher, [BUILT / f"threads.{mpi.name}"], only(transport), tmp_path)
    job.assert_carried(transport, at_least=2 * job.verified_bytes())


@pytest.mark.parametrize("transport", HOST_TRANSPORTS)
@pytest.mark.parametrize(
    ("mpi", "case"),
    [
        *((OPEN_MPI, case) for case in ("send", "receive", "flush", "lock")),
        # MPICH's locks and atomics are active messages, whose handlers need the target's own call.
        *((MPICH, case) for case in ("send", "receive", "flush")),
    ],
    ids=lambda each: each.name if isinstance(each, Mpi) else each,
)
def test_transfers_finish_while_a_rank_computes(
    mpi: Mpi, case: str, transport: str, tmp_path: Path
) -> None:
    # Not `sm`, which would take the allocated window.
    launcher = open_mpi_launcher("mpirun.openmpi", osc="ucx") if mpi is OPEN_MPI else mpi.launcher
    job = run_mpi(launcher, [BUILT / f"absent.{mpi.name}", case], only(transport), tmp_path)
    job.assert_carried_all(transport)


@pytest.mark.parametrize("transport", HOST_TRANSPORTS)
def test_openshmem_puts_gets_and_atomics(transport: str, tmp_path: Path) -> None:
    job = run_mpi(open_mpi_launcher("oshrun"), [BUILT / "shmem"], only(transport), tmp_path)
    job.assert_carried(transport, at_least=2 * job.verified_bytes())


def test_all_to_all_uses_shm_within_a_host_and_tcp_between(tmp_path: Path) -> None:
    two_hosts = HERE / "two-hosts"
    launcher: Command = [
        two_hosts,
        *open_mpi_launcher("mpirun.openmpi", interface="veth0"),
        *("--mca", "plm_rsh_agent", f"{two_hosts} --on", "--host", "10.78.0.1:2,10.78.0.2:2"),
        # This algorithm sends each block once, straight to its owner, so the counts are known.
        *("--mca", "coll", "basic,libnbc"),
    ]
    settings = {"UCX_TLS": "all", "UCX_NET_DEVICES": "veth0"}
    job = run_mpi(launcher, [BUILT / "alltoall"], settings, tmp_path, ranks=4)

    # Each rank has one neighbour on its own host and two on the other.
    per_peer = job.verified_bytes()
    for rank in job.processes:
        for counts in (rank.sent, rank.received):
            assert counts["shm"] == pytest.approx(per_peer, rel=0.05)
            assert counts["tcp"] == pytest.approx(2 * per_peer, rel=0.05)


def test_all_to_all_among_64_ranks(tmp_path: Path) -> None:
    job = run_mpi(OPEN_MPI.launcher, [BUILT / "alltoall", "70000"], only("shm"), tmp_path, ranks=64)
    job.assert_carried("shm", at_least=2 * 64 * 63 * job.verified_bytes())


@pytest.mark.guest
def test_all_to_all_starts_on_ud_and_goes_on_over_rc_too(tmp_path: Path) -> None:
    settings = {
        **only("ud_verbs"),
        "UCX_TLS": "rc,ud,self",
        "UCX_RC_VERBS_MAX_NUM_EPS": "0",
        "UCX_RC_MAX_ON_DEMAND": "2",
    }
    job = run_mpi(OPEN_MPI.launcher, [BUILT / "alltoall", "1048576"], settings, tmp_path, ranks=4)

    # Each rank has three peers and room for two queue pairs, so one pair at least stays on UD.
    for transport in GUEST_TRANSPORTS:
        assert sum(rank.sent[transport] for rank in job.processes) >= 1 << 20
