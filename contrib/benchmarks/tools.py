"""The `perftest` and `libfabric` parts: each library measured by its own tool, over loopback."""

import re
import socket
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import sweep
from rig import HOST_TRANSPORTS, BenchError, Command, Costs, Library, Rig, find, pinned, started
from tables import comparison

LISTEN_SECONDS = 20
# For each transport, the sizes with their repeats: about a tenth of a second's worth.
REPEATS = {"shm": {8: 200_000, 1 << 20: 500}, "tcp": {8: 10_000, 1 << 20: 200}}
PROVIDERS = {"shm": ("-p", "shm", "-e", "rdm"), "tcp": ("-p", "tcp", "-e", "msg", "-d", "lo")}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Asks the kernel, since a server would take a trial connection for its client."""
    sockets = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    return re.search(rf":{port:04X} 0+:0000 0A ", sockets) is not None


def serve(server: Command, client: Command, port: int) -> str:
    """Runs a server and then its client, and returns the client's output."""
    with started([*pinned(0), *server], LISTEN_SECONDS) as wait_for_server:
        deadline = time.monotonic() + LISTEN_SECONDS
        while not is_listening(port):
            if time.monotonic() > deadline:
                raise BenchError(f"the server never listened:\n{wait_for_server()}")
            time.sleep(0.005)
        with started([*pinned(1), *client]) as wait_for_client:
            output = wait_for_client()
        wait_for_server()
    return output


def run_perftest(rig: Rig, transport: str, library: Library) -> Costs:
    tool = library.prefix / "bin/ucx_perftest"
    if not tool.exists():
        raise BenchError(f"{tool} is missing")
    costs: Costs = {}
    for test in ("tag_lat", "tag_bw"):
        for size, usual in REPEATS[transport].items():
            port, repeats = free_port(), rig.repeats(usual)
            server: Command = [*library.on(transport), tool, "-p", port]
            options: Command = ["-t", test, "-s", size, "-n", repeats, "-w", repeats // 10 + 1]
            output = serve(server, [*server, "127.0.0.1", *options], port)
            # The last column is the overall rate, in messages a second.
            costs[test, size] = 1e9 / float(find(r"^Final:.* ([\d.]+) *$", output)[1])
    return costs


def perftest(rig: Rig) -> Iterator[str]:
    for transport in HOST_TRANSPORTS:
        yield f"### {transport}"
        yield comparison(rig.beside_ucx(partial(run_perftest, rig, transport)))


def run_fi_pingpong(rig: Rig, transport: str) -> Costs:
    costs: Costs = {}
    for size, usual in REPEATS[transport].items():
        port = free_port()
        tool: Command = [
            *("env", "FI_TCP_IFACE=lo", f"FI_PROVIDER={transport}", "fi_pingpong"),
            *(*PROVIDERS[transport], "-S", str(size), "-I", str(rig.repeats(usual))),
        ]
        output = serve([*tool, "-B", port], [*tool, "-P", port, "127.0.0.1"], port)
        # The last column but one is half a round trip, in microseconds.
        costs["ping-pong", size] = 1e3 * float(find(r"^\d.* ([\d.]+) +[\d.]+ *$", output)[1])
    return costs


def run_ping_pong(rig: Rig, transport: str) -> Costs:
    costs = sweep.measure(rig, transport, list(REPEATS[transport]), rig.rucx)
    return {case: ns for case, ns in costs.items() if case[0] == "ping-pong"}


def libfabric(rig: Rig) -> Iterator[str]:
    for transport in HOST_TRANSPORTS:
        contenders = {
            "rucx": partial(run_ping_pong, rig, transport),
            "libfabric": partial(run_fi_pingpong, rig, transport),
        }
        yield f"### {transport}"
        yield comparison(rig.take_turns(contenders))
