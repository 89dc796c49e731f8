"""What UCXX's users rely on besides sending. pytest runs these in UCXX's environment.

Run as a program, this is the peer: it connects to a port and plays the named part.
"""

import asyncio
import gc
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import pytest
import ucxx  # type: ignore[import-not-found]

BUFFERS = [bytes([size % 251]) * size for size in (1, 10_000, 1 << 20)]


async def play(port: int, part: str) -> None:
    endpoint = await ucxx.create_endpoint("127.0.0.1", port, connect_timeout=60)
    await endpoint.recv(bytearray(2))
    if part == "several":
        await endpoint.send_multi(BUFFERS)
    elif part == "one":
        await endpoint.send(b"last words")
    await endpoint.close()


@asynccontextmanager
async def peer(part: str) -> AsyncIterator[Any]:
    """An endpoint to a process that plays its part once it is sent two bytes, and then closes."""
    accepted: asyncio.Queue[Any] = asyncio.Queue()
    listener = ucxx.create_listener(accepted.put, connect_timeout=60)
    process = await asyncio.create_subprocess_exec(
        sys.executable, __file__, str(listener.port), part
    )
    async with asyncio.timeout(120):
        endpoint = await accepted.get()
        yield endpoint
        assert await process.wait() == 0
    endpoint.abort()
    listener.close()


async def ended(endpoint: Any) -> None:  # noqa: ANN401
    async with asyncio.timeout(60):
        while endpoint.alive:
            await asyncio.sleep(0.01)


@pytest.fixture(autouse=True)
def reset() -> Iterator[None]:
    yield
    gc.collect()
    ucxx.reset()


def test_a_setting_is_read_back(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("UCX_SEG_SIZE", "2M")
    assert ucxx.get_config()["SEG_SIZE"] == "2M"
    ucxx.init({"SEG_SIZE": "3M"})
    assert ucxx.get_config()["SEG_SIZE"] == "3M"


def test_a_bad_setting_is_refused() -> None:
    with pytest.raises(ucxx.exceptions.UCXInvalidParamError):
        ucxx.init({"SEG_SIZE": "roomy"})


@pytest.mark.asyncio
async def test_several_buffers_travel_as_one_message() -> None:
    async with peer("several") as endpoint:
        await endpoint.send(b"go")
        assert [bytes(buffer) for buffer in await endpoint.recv_multi()] == BUFFERS


@pytest.mark.asyncio
async def test_a_short_buffer_fails_its_receive() -> None:
    async with peer("one") as endpoint:
        await endpoint.send(b"go")
        with pytest.raises(ucxx.exceptions.UCXMessageTruncatedError):
            await endpoint.recv(bytearray(4))


@pytest.mark.asyncio
async def test_a_message_is_received_after_its_sender_has_closed() -> None:
    async with peer("one") as endpoint:
        await endpoint.send(b"go")
        await ended(endpoint)
        await endpoint.recv(buffer := bytearray(10))
        assert buffer == b"last words"


@pytest.mark.asyncio
async def test_the_peers_close_ends_a_receive_and_calls_back() -> None:
    async with peer("none") as endpoint:
        called, loop = asyncio.Event(), asyncio.get_running_loop()
        endpoint.set_close_callback(lambda: loop.call_soon_threadsafe(called.set))
        with pytest.raises(ucxx.exceptions.UCXError):
            await asyncio.gather(endpoint.recv(bytearray(4)), endpoint.send(b"go"))
        await called.wait()


@pytest.mark.asyncio
async def test_a_worker_that_has_gone_is_reported_in_the_words_that_clients_look_for() -> None:
    script = "import ucxx; print(bytes(ucxx.get_worker_address()).hex())"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    address = ucxx.get_ucx_address_from_buffer(bytes.fromhex(printed.split()[0]))
    words = "Destination is unreachable|Endpoint timeout"
    with pytest.raises(ucxx.exceptions.UCXError, match=words):
        endpoint = await ucxx.create_endpoint_from_worker_address(address)
        await ended(endpoint)
        endpoint._ep.raise_on_error()


if __name__ == "__main__":
    asyncio.run(play(int(sys.argv[1]), sys.argv[2]))
    ucxx.reset()
