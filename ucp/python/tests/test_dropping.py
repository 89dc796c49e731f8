"""A dropped request loses no failure, and one in a cycle is collected."""

import gc
import weakref

import pytest
import rucx
from support import LONG, noise


@pytest.mark.parametrize("ending", ["flush", "close", "worker"])
@pytest.mark.parametrize("kind", ["put", "get", "batch", "atomic"])
def test_a_dropped_failure_is_raised_once_by_the_next_flush_or_close(pair, kind, ending):
    (region, key), endpoint = pair.share(bytearray(8)), pair.endpoint
    batch = rucx.Batch(pair.near_context.map(bytearray(8)), key, [0], [0], 8)
    endpoint.put(key, 0, b"x").wait()
    endpoint.flush().wait()
    region.close()
    {
        "put": lambda: endpoint.put(key, 0, b"x"),
        "get": lambda: endpoint.get(key, 0, bytearray(8)),
        "batch": lambda: endpoint.put_batch(batch),
        "atomic": lambda: endpoint.fetch_atomic(key, 0, "add", 1),
    }[kind]()
    end = {"flush": endpoint.flush, "close": endpoint.close, "worker": pair.near.flush}[ending]
    with pytest.raises(rucx.AccessError):
        end().wait()
    pair.near.flush().wait()


def test_a_dropped_flush_passes_a_dropped_sends_failure_on(pair):
    pair.endpoint.stream_shutdown().wait()
    pair.endpoint.flush().wait()
    pair.endpoint.stream_send(b"refused")
    pair.near.flush()
    with pytest.raises(rucx.ClosedError, match="stream"):
        pair.endpoint.flush().wait()


def test_a_put_out_of_range_is_refused_by_its_call(pair):
    _region, key = pair.share(bytearray(8))
    with pytest.raises(rucx.OutOfRangeError):
        pair.endpoint.put(key, 4, bytes(8))
    pair.endpoint.flush().wait()


class Pool(bytearray):
    """A buffer that can refer to its request."""


def test_a_frame_that_raises_a_requests_result_is_collected_with_its_lease(pair):
    pool, keys = bytearray(4), []
    other = pair.far.connect(pair.far.address)

    def serve():
        lease = pair.back.grant(pair.far_context.map(pool, ""), "w")
        keys.append(pair.endpoint.unpack_key(lease.key))
        failed = other.failed()
        other.abort().wait()
        raise failed.wait()

    with pytest.raises(rucx.Error):
        serve()
    gc.collect()
    with pytest.raises(rucx.AccessError):
        pair.endpoint.put(keys[0], 0, b"late").wait()
        pair.endpoint.flush().wait()
    assert not any(pool)


def test_a_buffer_that_holds_its_receive_is_collected(pair):
    pool = Pool(4)
    pool.request = pair.far.receive(1, pool)
    alive = weakref.ref(pool)
    del pool
    gc.collect()
    assert alive() is None
    pair.endpoint.send(1, b"next")
    assert pair.far.receive_bytes(1).wait().data == b"next"


def test_a_buffer_that_holds_its_send_outlives_a_collection(pair):
    pool = Pool(noise(LONG))
    pool.request = pair.endpoint.send(1, pool)
    del pool
    gc.collect()
    assert any(type(it) is Pool and hasattr(it, "request") for it in gc.get_objects())
    assert pair.far.receive_bytes(1).wait().data == noise(LONG)
