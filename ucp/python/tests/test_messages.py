"""Tagged messages, streams, listeners and errors, with blocking calls."""

import pickle
import socket
import sys

import pytest
import rucx
from support import LONG, eventually, noise, stop_self, worker_on


@pytest.mark.parametrize("size", [0, 1, 5000, 100_000, LONG])
def test_a_message_arrives_whole(pair, transport, size):
    data, buffer = noise(size), bytearray(size + 3)
    receive = pair.far.receive(7, buffer)
    assert pair.endpoint.send(7, data).wait() is None
    received = receive.wait()
    assert (received.nbytes, received.tag) == (size, 7)
    assert buffer == data + bytes(3)
    assert receive.wait() is received
    assert pair.endpoint.transport == transport


@pytest.mark.parametrize("size", [0, 9, LONG])
def test_a_message_of_unknown_length_arrives_as_bytes(pair, size):
    send = pair.endpoint.send(2**64 - 1, noise(size))
    message = pair.far.receive_bytes(0, mask=0).wait()
    assert (message.data, message.tag) == (noise(size), 2**64 - 1)
    send.wait()


def test_messages_match_in_order_and_by_mask(pair):
    for tag in (0x10, 0x21, 0x22):
        pair.endpoint.send(tag, bytes([tag]))
    buffers = [bytearray(1) for _ in range(3)]
    receives = [
        pair.far.receive(t, b, mask=0xF0) for t, b in zip([0x20, 0x20, 0x10], buffers, strict=True)
    ]
    assert [receive.wait().tag for receive in receives] == [0x21, 0x22, 0x10]
    assert b"".join(buffers) == b"\x21\x22\x10"


def test_a_sender_can_be_answered_and_told_apart(pair):
    pair.endpoint.send(1, b"ping")
    sender = pair.far.receive(1, bytearray(4)).wait().sender
    assert {pair.back: "known"}[sender] == "known"
    assert sender != pair.endpoint
    sender.send(2, b"pong")
    assert pair.near.receive_bytes(2).wait().data == b"pong"


def test_a_truncated_receive_says_the_length_and_fails_alone(pair):
    pair.endpoint.send(1, b"too long")
    pair.endpoint.send(1, b"ok")
    with pytest.raises(rucx.TruncatedError, match="8 bytes") as caught:
        pair.far.receive(1, bytearray(2)).wait()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.nbytes, copy.status) == (rucx.TruncatedError, 8, "Truncated")
    assert pair.far.receive_bytes(1).wait().data == b"ok"


def test_a_stream_keeps_its_bytes_in_order_and_ends(pair):
    data, head, rest = noise(300_000), bytearray(100_001), bytearray(70_000)
    sends = [pair.endpoint.stream_send(part) for part in (data[:5], data[5:])]
    sends.append(pair.endpoint.stream_shutdown())
    assert pair.back.stream_receive(head, exact=True).wait() == len(head)
    while count := pair.back.stream_receive(rest).wait():
        head += rest[:count]
    assert head == data
    assert [send.wait() for send in sends] == [None] * 3
    with pytest.raises(rucx.ClosedError):
        pair.endpoint.stream_send(b"more").wait()


def test_a_listener_accepts_a_client(pair):
    with pair.far.listen(("127.0.0.1", 0)) as listener:
        client = pair.near.connect_socket(listener.address)
        send = client.stream_send(b"hello")
        server, buffer = listener.accept().wait(), bytearray(5)
    assert server.stream_receive(buffer, exact=True).wait() == 5
    assert (buffer, send.wait()) == (b"hello", None)


def test_closing_a_listener_cancels_its_accepts_and_frees_its_port(pair):
    listener = pair.far.listen(("127.0.0.1", 0))
    with pytest.raises(rucx.ResourceError):
        pair.near.listen(listener.address)
    accept = listener.accept()
    assert not accept.done()
    listener.close()
    with pytest.raises(rucx.CanceledError):
        accept.wait()
    with pytest.raises(rucx.CanceledError, match="listener has been closed"):
        listener.accept()
    assert pair.near.listen(listener.address).address == listener.address


def test_a_port_where_nothing_listens_is_an_endpoint_error(pair):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError) as caught:
            pair.near.connect_socket(bound.getsockname()).send(1, b"x").wait()
    assert isinstance(caught.value, rucx.EndpointError)


def test_a_closed_endpoint_refuses_operations(pair):
    pair.endpoint.send(1, b"last")
    closing = pair.endpoint.close()
    closing.wait()
    assert pair.endpoint.abort() is closing
    with pytest.raises(rucx.ClosedError):
        pair.endpoint.send(1, b"late").wait()
    assert pair.far.receive_bytes(1).wait().data == b"last"


def test_closing_a_worker_fails_its_requests(pair):
    requests = [pair.far.receive(1, bytearray(1)), pair.far.receive_bytes(1)]
    pair.far.close()
    for request in [*requests, pair.far.receive(1, bytearray(1))]:
        with pytest.raises(rucx.CanceledError):
            request.wait()


def test_a_failure_that_nobody_looks_at_is_reported_when_its_worker_closes(pair, monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    pair.endpoint.stream_shutdown().wait()
    with pytest.raises(ZeroDivisionError):
        _ = pair.endpoint.stream_send(b"dropped while an exception unwinds"), 1 / 0
    assert not reports
    pair.near.close()
    assert reports == [rucx.ClosedError]


def greet_and_stop(transport, address):
    endpoint = worker_on(transport).connect(address)
    endpoint.send(1, b"here").wait()
    endpoint.flush().wait()
    stop_self()


def test_a_peers_death_fails_its_endpoint_and_no_other(pair, transport, spawn):
    peer = spawn(greet_and_stop, transport, pair.near.address)
    endpoint = pair.near.receive_bytes(1).wait().sender
    peer.await_stop()
    failed, send = endpoint.failed(), endpoint.send(2, noise(LONG))
    assert not failed.done()
    peer.process.kill()
    with pytest.raises(rucx.PeerLostError):
        send.wait()
    assert isinstance(failed.wait(), rucx.EndpointError)
    pair.back.send(3, b"alive")
    assert pair.near.receive_bytes(3).wait().data == b"alive"


def test_a_sender_that_died_unwatched_is_a_lost_peer(pair, transport, spawn):
    peer = spawn(greet_and_stop, transport, pair.near.address)
    endpoint = pair.near.receive_bytes(1).wait().sender
    peer.await_stop()
    early = endpoint.failed()
    peer.process.kill()
    eventually(lambda: not pair.near.receive_bytes(9).done() and endpoint.transport is None)
    assert [type(it.wait()) for it in (early, endpoint.failed())] == [rucx.PeerLostError] * 2
    with pytest.raises(rucx.PeerLostError):
        endpoint.send(1, b"").wait()


def test_a_dropped_send_that_fails_later_fails_the_workers_flush(pair, transport, spawn):
    peer = spawn(greet_and_stop, transport, pair.near.address)
    endpoint = pair.near.receive_bytes(1).wait().sender
    peer.await_stop()
    endpoint.send(2, noise(LONG))
    peer.process.kill()
    endpoint.failed().wait()
    with pytest.raises(rucx.PeerLostError):
        pair.near.flush().wait()


def test_a_sender_refuses_to_be_closed_or_aborted(pair):
    pair.endpoint.send(1, b"")
    sender = pair.far.receive_bytes(1).wait().sender
    for end in (sender.close, sender.abort):
        with pytest.raises(rucx.UnsupportedError, match="does not own"):
            end()
    sender.send(2, b"open")
    assert pair.near.receive_bytes(2).wait().data == b"open"


def test_a_stream_that_ends_within_an_exact_receive_leaves_its_endpoint_open(pair):
    buffer = bytearray(8)
    pair.endpoint.stream_send(b"abc")
    pair.endpoint.stream_shutdown()
    with pytest.raises(rucx.EndOfStreamError) as caught:
        pair.back.stream_receive(buffer, exact=True).wait()
    assert buffer[: caught.value.nbytes] == b"abc"
    pair.back.send(1, b"open")
    assert pair.near.receive_bytes(1).wait().data == b"open"


def test_a_timeout_names_its_operation_and_peer(pair):
    with pytest.raises(rucx.TimedOutError, match=r"^stream_receive with worker .*: timed out"):
        pair.endpoint.stream_receive(bytearray(1)).wait(0)
    with pytest.raises(rucx.TimedOutError, match=r"^receive_bytes: timed out"):
        pair.near.receive_bytes(1).wait(0)


def test_bad_arguments_are_refused_by_name(pair):
    with pytest.raises(rucx.InvalidArgumentError, match="NO_SUCH"):
        rucx.Context(no_such="1")
    with pytest.raises(ValueError, match="STAND_IN"):
        rucx.Context(stand_in="perhaps")
    with pytest.raises(rucx.AccessError, match="address"):
        pair.near.connect(b"not an address")
    with pytest.raises(rucx.InvalidArgumentError, match="'tag'"):
        pair.endpoint.send(-1, b"")
    with pytest.raises(rucx.InvalidArgumentError, match="'offset'"):
        pair.endpoint.put(pair.share(bytearray(1))[1], -1, b"")
    with pytest.raises(rucx.InvalidArgumentError, match="65536"):
        pair.near.listen(("127.0.0.1", 65536))
    for timeout in (-1, float("nan")):
        with pytest.raises(rucx.InvalidArgumentError, match="timeout"):
            pair.near.flush().wait(timeout)
