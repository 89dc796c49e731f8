"""Puts, gets and atomic operations."""

import numpy as np
import pytest
import rucx
from support import noise


@pytest.mark.parametrize("size", [1, 70_000, 1 << 20])
def test_a_put_lands_and_a_get_reads_it(pair, size):
    pool, out = bytearray(size + 16), bytearray(size)
    region, key = pair.share(pool)
    assert key.nbytes == region.nbytes == size + 16
    pair.endpoint.put(key, 8, noise(size)).wait()
    pair.endpoint.flush().wait()
    assert pool == bytes(8) + noise(size) + bytes(8)
    pair.endpoint.get(key, 8, out).wait()
    assert out == noise(size)


def test_allocated_regions_and_their_slices_are_buffers(pair):
    near, far = pair.near_context.allocate(64), pair.far_context.allocate(64)
    key = pair.endpoint.unpack_key(far.pack_key())
    near.view()[:] = noise(64)
    pair.endpoint.put(key, 0, near.slice(32, 16))
    pair.endpoint.fence()
    pair.endpoint.send(1, near.slice(0, 8))
    pair.far.receive(1, far.slice(56, 8)).wait()
    assert far.view() == noise(64)[32:48] + bytes(40) + noise(64)[:8]
    with pytest.raises(IndexError, match="60..68"):  # noqa: RUF043
        near.slice(60, 8)


def test_atomic_operations_give_the_old_value(pair):
    words = np.array([0, 12], np.uint64)
    _region, key = pair.share(words)
    steps = [("add", 3), ("and", 6), ("or", 9), ("xor", 1), ("swap", 2**64 - 1)]
    assert [pair.endpoint.fetch_atomic(key, 8, *step).wait() for step in steps] == [
        12,
        15,
        6,
        15,
        14,
    ]
    assert pair.endpoint.compare_swap(key, 8, 5, 6).wait() == 2**64 - 1
    assert pair.endpoint.compare_swap(key, 8, 2**64 - 1, 7).wait() == 2**64 - 1
    assert words.tolist() == [0, 7]
    with pytest.raises(rucx.InvalidArgumentError, match="mul"):
        pair.endpoint.fetch_atomic(key, 8, "mul", 1)


def test_bounds_and_rights_are_kept(pair):
    pool = bytearray(16)
    _region, key = pair.share(pool, "r")
    with pytest.raises(rucx.OutOfRangeError):
        pair.endpoint.get(key, 9, bytearray(8)).wait()
    with pytest.raises(rucx.AccessError):
        pair.endpoint.put(key, 0, b"x").wait()
    with pytest.raises(rucx.AccessError):
        pair.endpoint.unpack_key(b"damaged")
    with pytest.raises(rucx.InvalidArgumentError, match="access"):
        pair.far_context.map(pool, "rx")
    assert not any(pool)


def test_closing_a_region_revokes_its_key(pair):
    region, key = pair.share(bytearray(16))
    region.close()
    with pytest.raises(rucx.AccessError):
        pair.endpoint.get(key, 0, bytearray(8)).wait()


def test_many_buffers_are_mapped_in_one_call(pair):
    rows, out = np.arange(2000, dtype=np.uint64).reshape(-1, 1), np.zeros(1, np.uint64)
    regions = pair.far_context.map_all([*rows, b"constant"], "r")
    assert len(regions) == 2001
    for index in (0, 1234, 2000):
        pair.endpoint.get(pair.endpoint.unpack_key(regions[index].pack_key()), 0, out).wait()
        assert out.tobytes() == (b"constant" if index == 2000 else rows[index].tobytes())
