"""A prefill process hands key-value pages to a decode process, which checks every byte.

For each prompt, decode leases some scattered pages of its pool to prefill. Prefill puts them a
layer at a time, and the last batch carries a notification. The first prefill process is killed in
the middle of a prompt. Decode then revokes the lease, and has a new process fill the same pages.

Run it with no arguments. It stays on loopback, and needs only NumPy.
"""

import asyncio
import os
import signal
import struct
import sys

import numpy as np
import rucx
from numpy.typing import NDArray

PAGE_SIZE = 16 << 10
POOL_PAGES = 2048
LAYERS, PAGES_A_LAYER = 8, 32
PROMPT_PAGES = LAYERS * PAGES_A_LAYER
PROMPTS = 6
FATAL_PROMPT = 3
TIMEOUT_SECONDS = 60

ORDER, FILLED = 1, 2  # Tags.
PROMPT = struct.Struct("<I")  # A prompt's number. In an order, the lease's key follows it.

Pages = NDArray[np.uint8]


def compute(prompt: int) -> Pages:
    """Stands in for the model: a prompt's pages, which both sides can work out."""
    return np.random.default_rng(prompt).integers(1, 256, (PROMPT_PAGES, PAGE_SIZE), np.uint8)


def prefill(port: int, is_doomed: bool) -> None:
    """Serves orders with blocking calls, until an empty one comes."""
    context = rucx.Context(net_devices="lo")
    pool = np.zeros((POOL_PAGES, PAGE_SIZE), np.uint8)
    region = context.map(pool, access="")
    rng = np.random.default_rng(1)
    with rucx.Worker(context) as worker:
        decode = worker.connect_socket(("127.0.0.1", port))
        while order := worker.receive_bytes(ORDER).wait(TIMEOUT_SECONDS).data:
            (prompt,), key = PROMPT.unpack_from(order), decode.unpack_key(order[PROMPT.size :])
            pages = rng.choice(POOL_PAGES, PROMPT_PAGES, replace=False)
            pool[pages] = compute(prompt)

            # Under a lease's key, its pages lie one after another.
            entries = np.arange(PROMPT_PAGES)
            whole = rucx.Batch.pages(region, key, pages, entries, PAGE_SIZE)
            for layer, indices in enumerate(np.split(entries, LAYERS)):
                batch = whole.select(indices)
                if layer == LAYERS - 1:
                    batch = batch.notifying(FILLED, PROMPT.pack(prompt))
                request = decode.put_batch(batch)
                if is_doomed and (prompt, layer) == (FATAL_PROMPT, LAYERS // 2):
                    os.kill(os.getpid(), signal.SIGKILL)
                request.wait(TIMEOUT_SECONDS)


class Decode:
    """Owns the pool, under asyncio. Peers have no rights to it but those of their leases."""

    def __init__(self) -> None:
        context = rucx.Context(net_devices="lo")
        self.pool = np.zeros((POOL_PAGES, PAGE_SIZE), np.uint8)
        self.region = context.map(self.pool, access="")
        self.worker = rucx.Worker(context)
        self.listener = self.worker.listen(("127.0.0.1", 0))

    async def start_prefill(self, *options: str) -> None:
        command = sys.executable, __file__, str(self.listener.address[1]), *options
        self.process = await asyncio.create_subprocess_exec(*command)
        self.prefill = await self.listener.accept()

    async def fetch(self, prompt: int, pages: NDArray[np.int64]) -> None:
        """Has `pages` filled. However it ends, the peer can no longer touch them."""
        lease = self.prefill.grant_pages(self.region, pages, PAGE_SIZE, "w")
        filled = asyncio.create_task(self.worker.receive_bytes(FILLED))
        failed = asyncio.create_task(self.prefill.failed())
        try:
            await self.prefill.send(ORDER, PROMPT.pack(prompt) + lease.key)
            await asyncio.wait([filled, failed], return_when=asyncio.FIRST_COMPLETED)
            if not filled.done():
                raise failed.result()
            if filled.result().data != PROMPT.pack(prompt):
                sys.exit(f"prompt {prompt}: the notification is another prompt's")
        finally:
            filled.cancel()
            failed.cancel()
            await lease.revoke()

    async def run(self) -> None:
        rng = np.random.default_rng(2)
        await self.start_prefill("--doomed")
        for prompt in range(PROMPTS):
            pages = rng.choice(POOL_PAGES, PROMPT_PAGES, replace=False)
            try:
                await self.fetch(prompt, pages)
            except rucx.EndpointError as error:
                landed = np.count_nonzero(self.pool[pages].any(axis=1))
                print(
                    f"prompt {prompt}: prefill died after {landed} of {len(pages)} pages: {error}"
                )
                await self.process.wait()
                await self.start_prefill()
                await self.fetch(prompt, pages)

            is_right = np.array_equal(self.pool[pages], compute(prompt))
            self.pool[pages] = 0
            if not is_right or self.pool.any():
                sys.exit(f"prompt {prompt}: the pool has wrong bytes")
            print(f"prompt {prompt}: {len(pages)} pages over {self.prefill.transport}, all correct")

        await self.prefill.send(ORDER, b"")
        if status := await self.process.wait():
            sys.exit(f"prefill ended with status {status}")
        print(f"checked {PROMPTS * PROMPT_PAGES * PAGE_SIZE} bytes")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        prefill(int(sys.argv[1]), is_doomed="--doomed" in sys.argv)
    else:
        asyncio.run(asyncio.wait_for(Decode().run(), TIMEOUT_SECONDS))
