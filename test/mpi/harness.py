"""Runs unmodified MPI programs on rucx, and reads back what each transport carried.

An MPI job can succeed without touching the library, so no test stops at a clean exit: each also
holds the job to the counts that rucx writes, when a worker is destroyed, to UCX_STATS_DEST.
"""

import json
import os
import re
import signal
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Where `run` has put rucx (in prefix/) and the compiled programs.
BUILT = Path(os.environ["RUCX_MPI_BUILT"])
PREFIX = BUILT / "prefix"
RUCX_RUN = PREFIX / "bin/rucx-run"
TIMEOUT_SECONDS = 300
PORT = 13337

Command = Sequence[str | Path]
# Goes before a command, to give it a network of its own that has only the loopback interface.
LOOPBACK_ONLY: Command = (
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
)


def installed(name: str) -> Path:
    """Where contrib/clients has put a client."""
    return Path(os.environ["RUCX_CLIENTS"]) / name


@dataclass(frozen=True)
class Mpi:
    """An MPI implementation, and the names that its pieces go by."""

    name: str
    launcher: Command
    library: str


def open_mpi_launcher(program: str | Path, interface: str = "lo", osc: str = "ucx,sm") -> Command:
    """With `btl self`, Open MPI has no way between ranks but through UCP.

    One-sided calls take it only when asked, and shared-memory windows need `sm`.
    """
    return (
        *(program, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "btl", "self", "--mca", "mpi_yield_when_idle", "1"),
        *("--mca", "oob_tcp_if_include", interface, "--mca", "osc", osc),
    )


OPEN_MPI = Mpi("openmpi", open_mpi_launcher("mpirun.openmpi"), "libmpi.so.40")
# Without NOLOCAL, MPICH uses shared memory of its own between ranks on one host.
MPICH = Mpi(
    "mpich",
    ("mpirun.mpich", "-iface", "lo", "-genv", "MPIR_CVAR_NOLOCAL", "1"),
    f"{BUILT}/libmpi.so.12",
)

HOST_TRANSPORTS = ("shm", "tcp")
GUEST_TRANSPORTS = ("rc_verbs", "ud_verbs")


def only(transport: str) -> dict[str, str]:
    """The settings that leave one transport between processes, for rucx and for UCX alike."""
    device = "rxe0:1" if transport in GUEST_TRANSPORTS else "lo"
    return {"UCX_TLS": f"{transport},self", "UCX_NET_DEVICES": device}


def execute(command: Command, settings: Mapping[str, str], folder: Path) -> str:
    """Runs a command to a successful end, and returns its output. It leaves no process behind."""
    print("$", *(f"{name}={value}" for name, value in settings.items()), *command)
    log = folder / "output"
    with log.open("w") as sink:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **settings},
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        status = process.wait(TIMEOUT_SECONDS)
    finally:
        if process.poll() is None:
            # Ranks have process groups of their own, so their launcher must live to end them.
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(TIMEOUT_SECONDS)
        output = log.read_text(errors="replace")
        print(*output.splitlines()[-80:], sep="\n")
    assert status == 0, f"the job exited with status {status}"
    return output


@dataclass(frozen=True)
class Traffic:
    """The bytes that one process sent and received, by transport, over all its workers."""

    sent: Counter[str]
    received: Counter[str]

    @classmethod
    def read(cls, path: Path) -> "Traffic":
        traffic = cls(Counter(), Counter())
        for line in path.read_text().splitlines():
            worker = json.loads(line)
            assert worker["library"] == "rucx"
            for transport, counts in worker["transports"].items():
                traffic.sent[transport] += counts["sent_bytes"]
                traffic.received[transport] += counts["received_bytes"]
        return traffic


@dataclass(frozen=True)
class Job:
    """A job that has ended well on rucx."""

    output: str
    processes: list[Traffic]

    def verified_bytes(self) -> int:
        """The payload that one of the programs in programs/ says it has checked."""
        claim = re.search(r"^verified (\d+) bytes$", self.output, re.MULTILINE)
        assert claim, "the program did not reach its end"
        return int(claim[1])

    def assert_carried(self, transport: str, at_least: int) -> None:
        """`transport` carried that many bytes in all, and no other went between processes.

        A transfer that involves only one side is counted only there, hence the sum.
        """
        total = sum((each.sent + each.received for each in self.processes), Counter[str]())
        assert total.keys() - {"self"} == {transport}, total
        assert total[transport] >= at_least, total

    def assert_carried_all(self, transport: str) -> None:
        """`transport` carried all the verified bytes. Only on shared memory can one side do it."""
        self.assert_carried(transport, (1 if transport == "shm" else 2) * self.verified_bytes())


def run_on_rucx(
    command: Command, settings: Mapping[str, str], folder: Path, processes: int | None
) -> Job:
    """Runs a command that starts that many processes through rucx-run, or with None, any number."""
    output = execute(command, {**settings, "UCX_STATS_DEST": f"file:{folder}/stats.%p"}, folder)
    traffic = [Traffic.read(path) for path in sorted(folder.glob("stats.*"))]
    assert len(traffic) == processes or (traffic and not processes), (
        f"{len(traffic)} of {processes} processes ran on rucx"
    )
    return Job(output, traffic)


def run_mpi(
    launcher: Command,
    program: Command,
    settings: Mapping[str, str],
    folder: Path,
    ranks: int = 2,
) -> Job:
    """Runs an MPI program on rucx, the way the manual says to."""
    return run_on_rucx([*launcher, "-np", str(ranks), RUCX_RUN, *program], settings, folder, ranks)


def server_and_client(program: Command, server: str, client: str, stop: str = "0") -> Command:
    """Runs a program on rucx with each of two lists of arguments, on PORT of a private network."""
    script = HERE / "server-and-client"
    return [*LOOPBACK_ONLY, script, str(PORT), stop, server, client, RUCX_RUN, *program]
