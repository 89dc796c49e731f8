"""Timeouts, cancelling and dropping lose no message, and free no buffer early."""

import asyncio
import contextlib
from functools import partial

import pytest
import rucx
from support import LONG, PATIENCE, is_exported, noise, stop_self, worker_on


def by_timeout(request):
    with pytest.raises(rucx.TimedOutError, match="timed out after 1ms"):
        request.wait(0.001)


def by_cancel(request):
    request.cancel()


def by_wait_for(request, timeout=0.001):
    async def wait():
        await asyncio.wait_for(request, timeout)

    with pytest.raises(TimeoutError):
        asyncio.run(wait())


def before_its_task_starts(request):
    by_wait_for(request, 0)


def by_task(request):
    async def wait():
        async with asyncio.timeout(0.001):
            await request

    with pytest.raises(TimeoutError):
        asyncio.run(wait())


each_way = pytest.mark.parametrize(
    "cancel", [by_timeout, by_cancel, by_wait_for, before_its_task_starts, by_task]
)


@each_way
def test_a_cancelled_receive_takes_no_message(pair, cancel):
    buffer = bytearray(4)
    receive = pair.far.receive(1, buffer)
    cancel(receive)
    assert not is_exported(buffer)
    pair.endpoint.send(1, b"next")
    assert pair.far.receive_bytes(1).wait().data == b"next"
    with pytest.raises(rucx.CanceledError):
        receive.wait()
    assert not any(buffer)


def by_dropping(_request):
    pass


@pytest.mark.parametrize("end", [by_cancel, before_its_task_starts])
@pytest.mark.parametrize("size", [5, LONG])
def test_a_receive_that_nobody_saw_end_gives_its_message_back(pair, size, end):
    buffer = bytearray(size)
    receive = pair.far.receive(1, buffer)
    pair.endpoint.send(1, noise(size)).wait()
    pair.endpoint.send(1, b"second")
    pair.endpoint.send(2, b"they have come")
    pair.far.receive_bytes(2).wait()
    end(receive)
    buffer[:] = bytes(size)
    assert [pair.far.receive_bytes(1).wait().data for _ in range(2)] == [noise(size), b"second"]


@pytest.mark.parametrize("end", [by_cancel, before_its_task_starts, by_dropping])
@pytest.mark.parametrize("kind", ["tagged", "stream"])
def test_a_receive_that_is_done_is_never_undone(pair, kind, end):
    send, receive = {
        "tagged": (partial(pair.endpoint.send, 1), partial(pair.far.receive, 1)),
        "stream": (pair.endpoint.stream_send, partial(pair.back.stream_receive, exact=True)),
    }[kind]
    buffer = bytearray(4)
    for message in (b"aaaa", b"bbbb"):
        send(message)
        request = receive(buffer)
        assert request.done(None)
        assert buffer == message
        buffer[:] = b"JUNK"
        end(request)
        del request


def test_dropping_a_receive_that_ended_unseen_delivers_nothing_twice(pair):
    buffer = bytearray(4)
    first, second = pair.far.receive(1, buffer), pair.far.receive(1, bytearray(4))
    for message in (b"aaaa", b"bbbb", b"cccc"):
        pair.endpoint.send(1, message)
    second.wait()
    assert buffer == b"aaaa"
    buffer[:] = b"JUNK"
    del first
    assert pair.far.receive_bytes(1).wait().data == b"cccc"


@pytest.mark.parametrize("end", [by_cancel, before_its_task_starts, by_dropping])
@pytest.mark.parametrize("patience", [0, None])
def test_a_client_that_nobody_was_given_waits_for_the_next_accept(pair, end, patience):
    with pair.far.listen(("127.0.0.1", 0)) as listener:
        accept, client = listener.accept(), pair.near.connect_socket(listener.address)
        send = client.stream_send(b"x")
        accept.done(patience)
        end(accept)
        del accept
        assert listener.accept().wait(PATIENCE).stream_receive(bytearray(1)).wait() == 1
        send.wait()


def test_a_task_that_is_cancelled_as_its_message_comes_loses_nothing(pair):
    async def race(number):
        task = asyncio.create_task(pair.far.receive_bytes(1))
        await asyncio.sleep(0)
        pair.endpoint.send(1, bytes([number]))
        for _ in range(number % 8):
            await asyncio.sleep(0)
        if task.cancel():
            await asyncio.wait([task])
            task = pair.far.receive_bytes(1)
        return (await task).data[0]

    async def main():
        return [await race(number) for number in range(100)]

    assert asyncio.run(main()) == list(range(100))


def test_a_cancelled_stream_receive_gives_its_bytes_back(pair):
    pair.endpoint.stream_send(b"abc")
    pair.endpoint.send(1, b"they have come")
    pair.far.receive_bytes(1).wait()
    by_timeout(pair.back.stream_receive(bytearray(6), exact=True))
    pair.endpoint.stream_send(b"def")
    buffer = bytearray(6)
    pair.back.stream_receive(buffer, exact=True).wait()
    assert buffer == b"abcdef"


@each_way
def test_a_cancelled_send_is_taken_back(pair, cancel):
    data = bytearray(LONG)
    send = pair.endpoint.send(1, data)
    cancel(send)
    with pytest.raises(rucx.CanceledError):
        send.wait()
    assert not is_exported(data)
    pair.endpoint.send(1, b"next")
    assert pair.far.receive_bytes(1).wait().data == b"next"


def test_done_does_not_cancel(pair):
    receive = pair.far.receive_bytes(1)
    assert not receive.done(0.001)
    pair.endpoint.send(1, b"late")
    assert receive.wait().data == b"late"


def offer_and_stop(address):
    context = rucx.Context(tls="tcp")
    worker, region = rucx.Worker(context), context.map(noise(LONG))
    endpoint = worker.connect(address)
    send = endpoint.send(1, region)
    endpoint.send(2, region.pack_key())
    endpoint.flush().wait()
    stop_self()
    with contextlib.suppress(rucx.EndpointError):
        send.wait()


@pytest.fixture
def stalled(spawn):
    """A worker, and a stopped peer on TCP that has offered it a long message and a key."""
    with worker_on("tcp") as worker:
        peer = spawn(offer_and_stop, worker.address)
        peer.await_stop()
        key = worker.receive_bytes(2).wait()
        yield worker, peer, key.sender, key.sender.unpack_key(key.data)
        peer.resume()
        peer.finish()


@pytest.mark.parametrize("cancel", [by_cancel, by_task])
@pytest.mark.parametrize("kind", ["receive", "get"])
def test_a_stalled_peer_loses_its_endpoint_and_the_buffer_is_free(stalled, kind, cancel):
    (worker, peer, endpoint, key), buffer = stalled, bytearray(LONG)
    request = worker.receive(1, buffer) if kind == "receive" else endpoint.get(key, 0, buffer)
    cancel(request)
    with pytest.raises(rucx.CanceledError if kind == "receive" else rucx.TimedOutError):
        request.wait(0)
    assert isinstance(endpoint.failed().wait(0), rucx.PeerLostError)
    assert not is_exported(buffer)
    peer.resume()
    with pytest.raises(rucx.TimedOutError if kind == "receive" else rucx.PeerLostError):
        worker.receive_bytes(1).wait(0.1)
    assert not any(buffer)


def test_a_task_that_is_cancelled_before_it_starts_lets_its_loop_run(stalled):
    _, peer, endpoint, key = stalled
    get = endpoint.get(key, 0, bytearray(LONG))

    async def main():
        task = asyncio.create_task(get)
        task.cancel()
        await asyncio.sleep(0)
        assert not task.done()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    peer.resume()
    with pytest.raises(rucx.TimedOutError):
        get.wait(0)


def test_cancelling_waits_for_a_message_that_is_arriving(stalled):
    (worker, peer, *_), buffer = stalled, bytearray(LONG)
    receive = worker.receive(1, buffer)
    peer.resume()
    # With no limit, where `cancel` has one that a busy machine could reach.
    receive._operation.cancel(float("inf"))
    assert not is_exported(buffer)
    buffer[:] = bytes(LONG)
    assert worker.receive_bytes(1).wait().data == noise(LONG)
