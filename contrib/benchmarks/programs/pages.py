"""Usage: pages.py rucx|nixl BATCHES

Moves scattered pages between two pools, by put and by get, and prints the median time of a batch:
from two fresh lists of page numbers until the initiator has its completion. The owner polls for the
notification meanwhile. Each batch's pages get new bytes before it, and are compared after it.
"""

import os
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from sides import loaded_ucp, run_pair

POOL_BYTES = 256 << 20
PAGES = 512
PAGE_SIZES = (4 << 10, 64 << 10)
WARM_UPS = 2
TAG = 1

Pool = NDArray[np.uint64]
Pages = NDArray[np.int32]


class Backend(Protocol):
    def card(self) -> Any: ...  # noqa: ANN401
    def connect(self, card: Any) -> None: ...  # noqa: ANN401
    def move(
        self, op: str, size: int, local: Pages, remote: Pages, notification: bytes
    ) -> None: ...
    def await_notification(self) -> bytes: ...
    def poll(self) -> None: ...
    def close(self) -> None: ...
    def library(self) -> str: ...


class Rucx:
    def __init__(self, _name: str, pool: Pool) -> None:
        import rucx

        context = rucx.Context()
        self.worker, self.region = rucx.Worker(context), context.map(pool)
        self.batch, self.version = rucx.Batch.pages, rucx.__version__
        self.idle = self.worker.receive(TAG + 1, bytearray())

    def card(self) -> tuple[bytes, bytes]:
        return self.worker.address, self.region.pack_key()

    def connect(self, card: tuple[bytes, bytes]) -> None:
        self.endpoint = self.worker.connect(card[0])
        self.key = self.endpoint.unpack_key(card[1])

    def move(self, op: str, size: int, local: Pages, remote: Pages, notification: bytes) -> None:
        batch = self.batch(self.region, self.key, local, remote, size).notifying(TAG, notification)
        (self.endpoint.put_batch if op == "put" else self.endpoint.get_batch)(batch).wait()

    def await_notification(self) -> bytes:
        receive = self.worker.receive_bytes(TAG)
        while not receive.done():
            pass
        return receive.wait().data

    def poll(self) -> None:
        self.idle.done()

    def close(self) -> None:
        self.worker.close()

    def library(self) -> str:
        return f"rucx {self.version}"


class Nixl:
    """With its lists of all pages prepared beforehand, and no progress thread: its fastest way."""

    def __init__(self, name: str, pool: Pool) -> None:
        from nixl_cu12 import nixl_agent, nixl_agent_config  # type: ignore[import-not-found]

        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False))
        self.address = pool.ctypes.data
        self.region = self.agent.register_memory([(self.address, POOL_BYTES, 0, "")], "DRAM")
        self.lists: dict[int, tuple[Any, Any]] = {}

    def card(self) -> tuple[bytes, int]:
        return self.agent.get_agent_metadata(), self.address

    def connect(self, card: tuple[bytes, int]) -> None:
        def prepare(agent: str, address: int, size: int) -> Any:  # noqa: ANN401
            pages = np.zeros((POOL_BYTES // size, 3), np.uint64)
            pages[:, 0], pages[:, 1] = np.arange(address, address + POOL_BYTES, size), size
            return self.agent.prep_xfer_dlist(agent, pages, "DRAM")

        self.agent.add_remote_agent(card[0])
        for size in PAGE_SIZES:
            ours = prepare("NIXL_INIT_AGENT", self.address, size)
            self.lists[size] = ours, prepare("owner", card[1], size)

    def move(self, op: str, size: int, local: Pages, remote: Pages, notification: bytes) -> None:
        (ours, theirs), op = self.lists[size], {"put": "WRITE", "get": "READ"}[op]
        handle = self.agent.make_prepped_xfer(op, ours, local, theirs, remote, notification)
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        self.agent.release_xfer_handle(handle)
        if state != "DONE":
            sys.exit(f"a transfer ended as {state}")

    def await_notification(self) -> bytes:
        while not (notifications := self.agent.get_new_notifs()):
            pass
        (notification,) = notifications["initiator"]
        return bytes(notification)

    def poll(self) -> None:
        self.agent.get_new_notifs()

    def close(self) -> None:
        for both in self.lists.values():
            for each in both:
                self.agent.release_dlist_handle(each)
        if self.lists:
            self.agent.remove_remote_agent("owner")
        self.agent.deregister_memory(self.region)

    def library(self) -> str:
        return loaded_ucp()


def start(name: str) -> tuple[Backend, Pool]:
    pool = np.ones(POOL_BYTES // 8, np.uint64)
    return (Rucx if sys.argv[1] == "rucx" else Nixl)(name, pool), pool


def batches(op: str, size: int) -> Iterator[tuple[int, Pages, Pages]]:
    """The same on both sides: a number of its own for each batch, and the pages of each side."""
    rng = np.random.default_rng([size, op == "put"])
    for _ in range(WARM_UPS + int(sys.argv[2])):
        local, remote = (rng.permutation(POOL_BYTES // size)[:PAGES].astype(np.int32) for _ in "lr")
        yield int(rng.integers(1 << 62)), local, remote


def contents(number: int, size: int) -> Iterator[Pool]:
    """Words that differ from batch to batch, from page to page and within a page."""
    words = np.arange(size // 8, dtype=np.uint64) + np.uint64(number)
    return (words + np.uint64(page * size) for page in range(PAGES))


class Side:
    def __init__(self, name: str, peer: Connection) -> None:
        self.backend, self.pool = start(name)
        self.peer = peer

    def fill(self, number: int, size: int, pages: Pages) -> None:
        for page, words in zip(pages, contents(number, size), strict=True):
            self.pool.reshape(-1, size // 8)[page] = words

    def check(self, number: int, size: int, pages: Pages) -> None:
        for page, words in zip(pages, contents(number, size), strict=True):
            if not np.array_equal(self.pool.reshape(-1, size // 8)[page], words):
                sys.exit(f"page {page} of {size} bytes is wrong")

    def meet(self) -> None:
        """Waits for the other side, which may need this one's progress to get there."""
        self.peer.send(None)
        while not self.peer.poll():
            self.backend.poll()
        self.peer.recv()


def cases() -> list[tuple[str, int]]:
    return [(op, size) for size in PAGE_SIZES for op in ("put", "get")]


def initiator(peer: Connection) -> None:
    side = Side("initiator", peer)
    side.backend.connect(peer.recv())
    for op, size in cases():
        times, all_batches = [], list(batches(op, size))
        for number, local, remote in all_batches:
            if op == "put":
                side.fill(number, size, local)
            side.meet()
            notification, before = b"%d" % number, time.perf_counter_ns()
            side.backend.move(op, size, local, remote, notification)
            times.append(time.perf_counter_ns() - before)
            side.meet()
            if op == "get":
                side.check(number, size, local)
        print(f"time {op} {size} {median(times[WARM_UPS:])} 0")
    side.meet()
    print("library", side.backend.library())
    side.backend.close()


def owner(peer: Connection) -> None:
    side = Side("owner", peer)
    peer.send(side.backend.card())
    for op, size in cases():
        for number, _, pages in batches(op, size):
            if op == "get":
                side.fill(number, size, pages)
            # It speaks last, and not by `meet`, whose polling could swallow the notification.
            peer.recv()
            peer.send(None)
            if side.backend.await_notification() != b"%d" % number:
                sys.exit("the notification is another batch's")
            side.meet()
            if op == "put":
                side.check(number, size, pages)
    side.meet()
    side.backend.close()
    leave()


def leave() -> None:
    """Skips the exit handlers, in which the UCX of NIXL's wheel crashes."""
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    run_pair(initiator, owner)
    leave()
