"""Batches and leases."""

import numpy as np
import pytest
import rucx
from support import Pair, noise, stop_self

PAGE, PAGES = 4096, 256


def pool_of(seed):
    return np.frombuffer(noise(PAGES * PAGE, seed), np.uint8).reshape(PAGES, PAGE).copy()


def scattered(count, seed):
    return np.random.default_rng(seed).permutation(PAGES)[:count]


class Pools:
    def __init__(self, pair):
        self.ours, self.theirs = pool_of(1), pool_of(2)
        self.region = pair.near_context.map(self.ours, "")
        self.their_region, self.key = pair.share(self.theirs)

    def batch(self, local, remote):
        return rucx.Batch.pages(self.region, self.key, local, remote, PAGE)


@pytest.fixture
def pools(pair):
    return Pools(pair)


@pytest.fixture(scope="module")
def local():
    pair = Pair("shm")
    with pair.near, pair.far:
        yield pair, Pools(pair)


def test_a_put_is_in_place_when_its_notification_comes(pair, pools):
    here, there, expected = scattered(100, 3), scattered(100, 4), pool_of(2)
    expected[there] = pools.ours[here]
    batch = pools.batch(here, there)
    assert (len(batch), batch.nbytes) == (100, 100 * PAGE)
    put = pair.endpoint.put_batch(batch.notifying(5, b"done"))
    assert pair.far.receive_bytes(5).wait().data == b"done"
    assert np.array_equal(pools.theirs, expected)
    put.wait()


def test_a_get_takes_offsets_and_lengths(pair, pools):
    ours, theirs, expected = pools.ours.ravel(), pools.theirs.ravel(), pool_of(1).ravel()
    expected[5:8], expected[9000:79_000] = theirs[100:103], theirs[7:70_007]
    batch = rucx.Batch(pools.region, pools.key, [5, 9000], [100, 7], np.array([3, 70_000]))
    pair.endpoint.get_batch(batch.notifying(5)).wait()
    assert np.array_equal(ours, expected)
    assert pair.far.receive_bytes(5).wait().data == b""


def test_prepared_lists_are_selected_from_and_joined(pair, pools):
    other = pool_of(5)
    _region, other_key = pair.share(other)
    everything, chosen = np.arange(PAGES), scattered(20, 6)
    first = pools.batch(everything, everything[::-1]).select(chosen)
    second = rucx.Batch(pools.region, other_key, np.array([0]), np.array([PAGE]), np.int64(PAGE))
    pair.endpoint.put_batch(rucx.Batch.join([first, second])).wait()
    expected = pool_of(2), pool_of(5)
    expected[0][PAGES - 1 - chosen], expected[1][1] = pools.ours[chosen], pools.ours[0]
    assert np.array_equal((pools.theirs, other), expected)
    with pytest.raises(rucx.OutOfRangeError, match="20"):
        first.select([0, 20])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "q", "Q"])
def test_a_list_has_any_integer_type_and_any_stride(local, dtype):
    pair, pools = local
    table = np.array([[3, 127], [100, 0]], dtype)
    pools.ours[:] = 0
    pair.endpoint.get_batch(pools.batch(table[:, 0], table[:, 1])).wait()
    assert np.array_equal(pools.ours[[3, 100]], pools.theirs[[127, 0]])


@pytest.mark.parametrize(
    ("bad", "error", "cause"),
    [
        (np.array([0, -3], np.int8), rucx.InvalidArgumentError, r"remote\[1\] is -3"),
        ([0, -3], rucx.InvalidArgumentError, r"remote\[1\] is -3"),
        (np.array([0, 2**63], np.uint64), rucx.InvalidArgumentError, r"remote\[1\] is 9223"),
        (np.array([0, PAGES]), rucx.OutOfRangeError, r"\b1\b"),
        (np.array([0]), rucx.InvalidArgumentError, "local has 2 entries, and remote has 1"),
        (np.zeros((2, 1), int), rucx.InvalidArgumentError, "remote must have one dimension"),
        (np.zeros(2), TypeError, "remote must hold integers"),
        (np.ones(2, bool), TypeError, "remote must hold integers"),
        (np.array([0, -3], ">i8"), rucx.InvalidArgumentError, r"remote\[1\] is -3,"),
        ({0, 1}, TypeError, "not a set"),
        (np.ma.array([0, 1], mask=[0, 1]), TypeError, "masked array"),
        ([0, 1.5], TypeError, r"remote\[1\] is 1.5"),
        (None, TypeError, "remote must be an array"),
    ],
)
def test_a_bad_list_is_refused_by_name(local, bad, error, cause):
    with pytest.raises(error, match=cause):
        local[1].batch(np.arange(2), bad)


def test_an_empty_batch_still_notifies(pair, pools):
    pair.endpoint.put_batch(pools.batch(np.array([]), []).notifying(1, b"none")).wait()
    assert pair.far.receive_bytes(1).wait().data == b"none"


def test_a_lease_reaches_its_pages_alone_and_only_until_it_is_revoked(pair):
    pool, pages, source = pool_of(2), scattered(10, 7), pool_of(1)
    lease = pair.back.grant_pages(pair.far_context.map(pool, ""), pages, PAGE, "w")
    key, region = pair.endpoint.unpack_key(lease.key), pair.near_context.map(source, "")
    assert key.nbytes == 10 * PAGE
    pair.endpoint.put_batch(rucx.Batch.pages(region, key, range(10), range(10), PAGE)).wait()
    with pytest.raises(rucx.AccessError):
        pair.endpoint.get(key, 0, bytearray(1)).wait()

    assert lease.revoke() is lease.revoke()
    lease.revoke().wait()
    late = rucx.Batch.pages(region, key, range(10, 20), range(10), PAGE).notifying(1, b"late")
    with pytest.raises(rucx.AccessError):
        pair.endpoint.put_batch(late).wait()
    pair.endpoint.send(1, b"after")
    assert pair.far.receive_bytes(1).wait().data == b"after"
    expected = pool_of(2)
    expected[pages] = source[:10]
    assert np.array_equal(pool, expected)


def test_a_slice_can_be_granted(pair):
    region, out = pair.far_context.map(noise(100), ""), bytearray(30)
    lease = pair.back.grant(region.slice(50, 30), "r")
    pair.endpoint.get(pair.endpoint.unpack_key(lease.key), 0, out).wait()
    assert out == noise(100)[50:80]
    with pytest.raises(rucx.Error):
        pair.back.grant(region, "w")
    with pytest.raises(rucx.OutOfRangeError):
        pair.back.grant_pages(region, [0, 10], 10, "r")
    with pytest.raises(TypeError, match="Region or a RegionSlice, not bytearray"):
        pair.back.grant(out, "r")


def put_around_a_stop(transport, address):
    context = rucx.Context(tls=transport)
    worker = rucx.Worker(context)
    owner = worker.connect(address)
    owner.send(1, b"")
    key = owner.unpack_key(worker.receive_bytes(2).wait().data)
    batch = rucx.Batch.pages(context.map(pool_of(1)), key, range(50), range(50), PAGE)
    owner.put_batch(batch).wait()
    stop_self()
    with pytest.raises(rucx.AccessError):
        owner.put_batch(batch).wait()


def test_pages_revoked_from_a_stopped_peer_stay_intact(pair, transport, spawn):
    pool, pages = pool_of(2), scattered(50, 8)
    peer = spawn(put_around_a_stop, transport, pair.far.address)
    endpoint = pair.far.receive_bytes(1).wait().sender
    lease = endpoint.grant_pages(pair.far_context.map(pool, ""), pages, PAGE, "w")
    endpoint.send(2, lease.key).wait()
    peer.await_stop()
    assert np.array_equal(pool[pages], pool_of(1)[:50])
    lease.revoke().wait()
    pool[:] = 0
    peer.resume()
    peer.finish()
    assert not pool.any()
