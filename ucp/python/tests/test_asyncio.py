"""Requests on event loops."""

import asyncio
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rucx
from support import LONG, Pair, noise


async def echo(worker, count):
    for _ in range(count):
        message = await worker.receive_bytes(1)
        await message.sender.send(2, message.data[::-1])


async def ask(pair, sizes):
    for seed, size in enumerate(sizes):
        reply = bytearray(size)
        await asyncio.gather(pair.endpoint.send(1, noise(size, seed)), pair.near.receive(2, reply))
        assert reply == noise(size, seed)[::-1]


def test_two_workers_talk_on_one_loop_and_then_on_another(pair):
    async def main():
        sizes = [0, 8, 100_000, LONG] + [8] * 50
        await asyncio.gather(echo(pair.far, len(sizes)), ask(pair, sizes))

    asyncio.run(main())
    asyncio.run(main())


def test_a_server_streams_and_moves_pages(pair):
    async def main():
        listener = pair.far.listen(("127.0.0.1", 0))
        accept = asyncio.create_task(listener.accept())
        await asyncio.sleep(0.002)
        client = pair.near.connect_socket(listener.address)
        server, pool = await accept, np.zeros((4, 64), np.uint8)
        lease = server.grant_pages(pair.far_context.map(pool, ""), np.array([3, 1]), 64, "w")
        packed = bytearray(len(lease.key))
        await asyncio.gather(
            client.stream_receive(packed, exact=True), server.stream_send(lease.key)
        )
        region, key = pair.near_context.map(noise(128)), client.unpack_key(packed)
        await client.put_batch(rucx.Batch.pages(region, key, [0, 1], [0, 1], 64))
        await lease.revoke()
        assert pool[[3, 1]].tobytes() == noise(128)
        await client.abort()
        assert isinstance(await server.failed(), rucx.EndpointError)

    asyncio.run(main())


def test_each_of_many_waiting_tasks_gets_its_own_message(pair):
    async def main():
        words = np.zeros((500, 1), np.int64)
        receives = asyncio.gather(*(pair.far.receive(tag, word) for tag, word in enumerate(words)))
        await asyncio.sleep(0.002)
        for tag in np.random.default_rng(0).permutation(len(words)):
            await pair.endpoint.send(tag, np.int64(3 * tag))
        assert [received.tag for received in await receives] == list(range(len(words)))
        assert np.array_equal(words.ravel(), 3 * np.arange(len(words)))

    asyncio.run(main())


def test_tasks_and_a_thread_can_wait_for_one_request(pair):
    async def main():
        receive = pair.far.receive_bytes(1)
        waiters = [
            asyncio.create_task(each)
            for each in (receive, receive, asyncio.to_thread(receive.wait))
        ]
        await asyncio.sleep(0.005)
        pair.endpoint.send(1, b"once")
        assert [message.data for message in await asyncio.gather(*waiters)] == [b"once"] * 3

    asyncio.run(main())


def test_awaits_that_never_wait_still_let_other_tasks_run(pair):
    async def main():
        other = asyncio.create_task(asyncio.sleep(0.001))
        while not other.done():
            await pair.near.flush()
        return await other is None

    assert asyncio.run(main())


def test_closing_a_worker_wakes_its_tasks(pair):
    async def main():
        requests = pair.far.receive(1, bytearray(1)), pair.far.receive_bytes(1)
        results = asyncio.gather(*requests, return_exceptions=True)
        await asyncio.sleep(0.005)
        await asyncio.to_thread(pair.far.close)
        return [type(result) for result in await results]

    assert asyncio.run(main()) == [rucx.CanceledError] * 2


def test_loops_on_several_threads_share_a_worker(pair):
    async def count(tag):
        for number in range(100):
            receive = pair.far.receive_bytes(tag)
            await pair.endpoint.send(tag, bytes([number]))
            assert (await receive).data == bytes([number])
        return tag

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda tag: asyncio.run(count(tag)), range(3))) == [0, 1, 2]


def test_a_loop_lets_go_of_a_worker_that_nobody_waits_for(transport):
    def signals():
        """How many eventfds are open. Each worker and each driver has some."""
        links = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
        return sum("eventfd" in link for link in links)

    async def use():
        pair = Pair(transport)
        receive = asyncio.create_task(pair.far.receive_bytes(1))
        await asyncio.sleep(0.005)
        pair.endpoint.send(1, b"")
        await receive
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pair.far.receive_bytes(1), 0.005)

    async def main():
        counts = []
        for _ in range(3):
            await use()
            await asyncio.sleep(0.001)
            gc.collect()
            counts.append(signals())
        assert counts[2] <= counts[0]

    asyncio.run(main())
