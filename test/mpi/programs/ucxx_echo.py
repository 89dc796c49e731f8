"""A UCXX server echoes a client's tagged, stream and active messages, met through a listener."""

import asyncio
import random
import subprocess
import sys
from typing import Any

import ucxx  # type: ignore[import-not-found]
from ucxx._lib.arr import Array  # type: ignore[import-not-found]

KINDS = ("tag", "stream", "active")
SIZES = (1, 1000, 100_000, 4 << 20)


async def send(endpoint: Any, kind: str, payload: bytes) -> None:  # noqa: ANN401
    if kind == "tag":
        await endpoint.send(payload)
    elif kind == "stream":
        # Only UCXX's lower layer offers streams.
        await endpoint._ep.stream_send(Array(payload)).wait()
    else:
        await endpoint.am_send(payload)


async def receive(endpoint: Any, kind: str, size: int) -> bytes:  # noqa: ANN401
    buffer = bytearray(size)
    if kind == "tag":
        await endpoint.recv(buffer)
    elif kind == "stream":
        await endpoint._ep.stream_recv(Array(buffer)).wait()
    else:
        buffer = await endpoint.am_recv()
    return bytes(buffer)


async def client(port: int) -> None:
    endpoint = await ucxx.create_endpoint("127.0.0.1", port, connect_timeout=60)
    for kind in KINDS:
        for size in SIZES:
            payload = random.Random(f"{kind}{size}").randbytes(size)
            await send(endpoint, kind, payload)
            assert await receive(endpoint, kind, size) == payload[::-1], (kind, size)
    await send(endpoint, "tag", b"!")
    await endpoint.close()
    print(f"verified {len(KINDS) * sum(SIZES)} bytes")


async def server() -> None:
    accepted: asyncio.Queue[Any] = asyncio.Queue()
    listener = ucxx.create_listener(accepted.put, connect_timeout=60)
    with subprocess.Popen([sys.executable, __file__, str(listener.port)]) as peer:
        endpoint = await accepted.get()
        for kind in KINDS:
            for size in SIZES:
                await send(endpoint, kind, (await receive(endpoint, kind, size))[::-1])
        assert await receive(endpoint, "tag", 1) == b"!"
        await endpoint.close()
        assert await asyncio.to_thread(peer.wait) == 0
    listener.close()


if __name__ == "__main__":
    asyncio.run(client(int(sys.argv[1])) if len(sys.argv) > 1 else server())
    ucxx.reset()
