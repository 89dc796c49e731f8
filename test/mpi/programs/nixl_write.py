"""One NIXL agent writes into another's host memory, and notifies it."""

import ctypes
import multiprocessing
import random
import time
from multiprocessing.connection import Connection

from nixl_cu12 import nixl_agent  # type: ignore[import-not-found]

PAYLOAD = random.Random(1).randbytes(4 << 20)
NOTIFICATION = b"written"


def target(initiator: Connection) -> None:
    agent = nixl_agent("target")
    memory = ctypes.create_string_buffer(len(PAYLOAD))
    region = agent.register_memory([(ctypes.addressof(memory), len(PAYLOAD), 0, "")], "DRAM")
    initiator.send((agent.get_agent_metadata(), ctypes.addressof(memory)))

    while not (notifications := agent.get_new_notifs()):
        time.sleep(0.001)
    assert notifications == {"initiator": [NOTIFICATION]}
    assert memory.raw == PAYLOAD
    print(f"verified {len(PAYLOAD)} bytes")

    initiator.recv()
    agent.deregister_memory(region)


def initiator(target: Connection) -> None:
    agent = nixl_agent("initiator")
    memory = ctypes.create_string_buffer(PAYLOAD, len(PAYLOAD))
    region = agent.register_memory([(ctypes.addressof(memory), len(PAYLOAD), 0, "")], "DRAM")
    metadata, address = target.recv()
    agent.add_remote_agent(metadata)

    remote = agent.get_xfer_descs([(address, len(PAYLOAD), 0)], "DRAM")
    write = agent.initialize_xfer("WRITE", region.trim(), remote, "target", NOTIFICATION)
    state = agent.transfer(write)
    while state == "PROC":
        time.sleep(0.001)
        state = agent.check_xfer_state(write)
    assert state == "DONE"

    agent.release_xfer_handle(write)
    agent.remove_remote_agent("target")
    agent.deregister_memory(region)
    target.send("done")


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    peer = multiprocessing.get_context("spawn").Process(target=target, args=(theirs,), daemon=True)
    peer.start()
    theirs.close()
    initiator(ours)
    peer.join()
    assert peer.exitcode == 0, peer.exitcode
