"""Usage: round_trip.py rucx|ucxx|streams|sockets|protocol ROUND_TRIPS

A client sends 8 bytes, and a server sends them back, each under asyncio. It checks every reply, and
prints the time of a round trip: the median over ten equal runs, after one to warm up.
"""

import asyncio
import platform
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, NamedTuple

from sides import loaded_ucp, run_pair

HOST, SIZE, RUNS, TAG = "127.0.0.1", 8, 10, 1
PYTHON = f"Python {platform.python_version()}"


class Link(NamedTuple):
    library: str
    send: Callable[[bytes | bytearray], Awaitable[object]]
    receive: Callable[[], Awaitable[bytes | bytearray]]


@asynccontextmanager
async def on_rucx(peer: Connection, is_server: bool) -> AsyncIterator[Link]:
    import rucx

    with rucx.Worker(rucx.Context()) as worker:
        if is_server:
            listener = worker.listen((HOST, 0))
            peer.send(listener.address[1])
            endpoint = await listener.accept()
        else:
            endpoint = worker.connect_socket((HOST, peer.recv()))
        buffer = bytearray(SIZE)

        async def receive() -> bytearray:
            await worker.receive(TAG, buffer)
            return buffer

        yield Link(f"rucx {rucx.__version__}", lambda data: endpoint.send(TAG, data), receive)


@asynccontextmanager
async def on_ucxx(peer: Connection, is_server: bool) -> AsyncIterator[Link]:
    import ucxx  # type: ignore[import-not-found]

    if is_server:
        accepted: asyncio.Queue[Any] = asyncio.Queue()
        listener = ucxx.create_listener(accepted.put)
        peer.send(listener.port)
        endpoint = await accepted.get()
    else:
        endpoint = await ucxx.create_endpoint(HOST, peer.recv())
    buffer = bytearray(SIZE)

    async def receive() -> bytearray:
        await endpoint.recv(buffer)
        return buffer

    yield Link(loaded_ucp(), endpoint.send, receive)
    await endpoint.close()


@asynccontextmanager
async def on_streams(peer: Connection, is_server: bool) -> AsyncIterator[Link]:
    if is_server:
        accepted: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
        server = await asyncio.start_server(lambda r, w: accepted.put((r, w)), HOST, 0)
        peer.send(server.sockets[0].getsockname()[1])
        reader, writer = await accepted.get()
    else:
        reader, writer = await asyncio.open_connection(HOST, peer.recv())

    def send(data: bytes | bytearray) -> Awaitable[None]:
        writer.write(data)
        return writer.drain()

    yield Link(PYTHON, send, lambda: reader.readexactly(SIZE))
    writer.close()


async def connected_socket(peer: Connection, is_server: bool) -> socket.socket:
    if is_server:
        with socket.create_server((HOST, 0)) as listener:
            peer.send(listener.getsockname()[1])
            connection, _ = await asyncio.to_thread(listener.accept)
    else:
        connection = socket.create_connection((HOST, peer.recv()))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setblocking(False)
    return connection


@asynccontextmanager
async def on_sockets(peer: Connection, is_server: bool) -> AsyncIterator[Link]:
    loop, buffer = asyncio.get_running_loop(), bytearray(SIZE)
    with await connected_socket(peer, is_server) as connection:

        async def receive() -> bytearray:
            if await loop.sock_recv_into(connection, buffer) != SIZE:
                sys.exit("a message is short")
            return buffer

        yield Link(PYTHON, partial(loop.sock_sendall, connection), receive)


class Receiver(asyncio.BufferedProtocol):
    """Reads each message into one buffer, and stays registered with the loop between them."""

    def __init__(self) -> None:
        self.loop, self.buffer = asyncio.get_running_loop(), bytearray(SIZE)
        self.count: asyncio.Future[int] = self.loop.create_future()

    def get_buffer(self, _sizehint: int) -> bytearray:
        return self.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.count.set_result(nbytes)

    def connection_lost(self, _error: Exception | None) -> None:
        self.count.cancel()

    async def receive(self) -> bytearray:
        if await self.count != SIZE:
            sys.exit("a message is short")
        self.count = self.loop.create_future()
        return self.buffer


@asynccontextmanager
async def on_protocol(peer: Connection, is_server: bool) -> AsyncIterator[Link]:
    loop, connection = asyncio.get_running_loop(), await connected_socket(peer, is_server)
    transport, receiver = await loop.create_connection(Receiver, sock=connection)

    async def send(data: bytes | bytearray) -> None:
        transport.write(data)

    yield Link(PYTHON, send, receiver.receive)
    transport.close()


async def talk(peer: Connection, is_server: bool) -> None:
    connect = {
        "rucx": on_rucx,
        "ucxx": on_ucxx,
        "streams": on_streams,
        "sockets": on_sockets,
        "protocol": on_protocol,
    }[sys.argv[1]]
    count, times = max(1, int(sys.argv[2]) // RUNS), []
    async with connect(peer, is_server) as (library, send, receive):
        for run in range(RUNS + 1):
            before = time.perf_counter_ns()
            for number in range(run * count, (run + 1) * count):
                if is_server:
                    await send(await receive())
                    continue
                message = number.to_bytes(SIZE)
                await send(message)
                if await receive() != message:
                    sys.exit("a reply is wrong")
            times.append((time.perf_counter_ns() - before) / count)
        # Neither closes while the other still has something to receive.
        peer.send(None)
        await asyncio.to_thread(peer.recv)
    if not is_server:
        print(f"time round-trip {SIZE} {median(times[1:])} 0\nlibrary {library}")


def client(peer: Connection) -> None:
    asyncio.run(talk(peer, is_server=False))


def server(peer: Connection) -> None:
    asyncio.run(talk(peer, is_server=True))


if __name__ == "__main__":
    run_pair(client, server)
