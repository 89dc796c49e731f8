"""Which objects are buffers, and for how long they are held."""

import array
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest
import rucx
from support import LONG, Pair, eventually, is_exported, noise


class Tensor:
    """Offers DLPack alone, as PyTorch does."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldTensor(Tensor):
    """From before DLPack 1.0."""

    def __dlpack__(self):
        return self.array.__dlpack__()


class CopyingTensor(Tensor):
    def __dlpack__(self, max_version, copy):
        return self.array.__dlpack__(max_version=max_version, copy=True)


def as_is(array):
    return array


each_protocol = pytest.mark.parametrize("wrap", [as_is, Tensor, OldTensor])


@pytest.fixture(scope="module")
def local():
    pair = Pair("shm")
    with pair.near, pair.far:
        yield pair


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(64),
        lambda: memoryview(bytearray(80))[8:72],
        lambda: array.array("d", bytes(64)),
        lambda: mmap.mmap(-1, 64),
        lambda: (ctypes.c_int32 * 16)(),
        lambda: np.zeros((2, 4, 4), np.float16),
        lambda: np.zeros(4, [("On", "u8"), ("Off", "f8")]),
    ],
)
def test_any_contiguous_buffer_is_a_source_and_a_target(local, make):
    buffer = make()
    local.endpoint.send(1, noise(64))
    assert local.far.receive(1, buffer).wait().nbytes == 64
    local.back.send(1, buffer)
    assert local.near.receive_bytes(1).wait().data == noise(64)


@each_protocol
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (3, 1, 4)])
def test_an_array_is_used_in_place(local, wrap, shape):
    source, whole = np.random.default_rng(0).random(shape), np.zeros((3, *shape))
    local.endpoint.send(1, wrap(np.asarray(source)))
    local.far.receive(1, wrap(whole[1, ...])).wait()
    assert np.array_equal(whole[1], source)
    assert not whole[::2].any()


@each_protocol
def test_a_mapped_array_is_not_copied(local, wrap):
    pool, out = np.zeros(8, np.uint8), bytearray(8)
    _region, key = local.share(wrap(pool))
    pool[:] = 5
    local.endpoint.get(key, 0, out).wait()
    assert out == bytes([5] * 8)


@each_protocol
@pytest.mark.parametrize("cut", [lambda a: a[:, :2], lambda a: a.T, lambda a: a[0, ::-1]])
def test_a_buffer_that_is_not_contiguous_is_refused(local, wrap, cut):
    bad = wrap(cut(np.zeros((4, 4))))
    with pytest.raises(rucx.BadBufferError, match="data is not C-contiguous"):
        local.endpoint.send(1, bad)
    with pytest.raises(BufferError, match="buffer is not C-contiguous"):
        local.far.receive(1, bad)
    with pytest.raises(ValueError, match=r"buffers\[1\] is not C-contiguous"):
        local.far_context.map_all([bytearray(1), bad])


FROZEN = np.frombuffer(b"constant", np.uint8)


@pytest.mark.parametrize("frozen", [b"constant", FROZEN, Tensor(FROZEN)])
def test_a_read_only_buffer_is_a_source_and_never_a_target(local, frozen):
    region, key = local.share(frozen)
    for post in (
        lambda: local.far.receive(1, frozen),
        lambda: local.far.receive(1, region),
        lambda: local.back.stream_receive(frozen),
        lambda: local.endpoint.get(key, 0, frozen),
        lambda: local.endpoint.get_batch(rucx.Batch(region, key, [0], [0], 1)),
        lambda: local.far_context.map(frozen, "rw"),
    ):
        with pytest.raises(rucx.BadBufferError, match="read-only"):
            post()
    with pytest.raises(rucx.AccessError):
        local.endpoint.put(key, 0, b"x").wait()
    assert region.view().readonly
    local.endpoint.send(1, frozen)
    assert local.far.receive_bytes(1).wait().data == b"constant"


@pytest.mark.parametrize(
    ("bad", "error", "cause"),
    [
        ("text", TypeError, "buffer protocol or DLPack, and str does not"),
        (np.array([None]), rucx.BadBufferError, "holds Python objects"),
        (np.zeros(1, [("a", "u8"), ("b", "O")]), rucx.BadBufferError, "holds Python objects"),
        (np.zeros(1, "datetime64[s]"), rucx.BadBufferError, "does not give out its bytes"),
        (CopyingTensor(np.zeros(1)), rucx.BadBufferError, "gave a copy"),
    ],
)
def test_what_is_no_buffer_is_refused(local, bad, error, cause):
    with pytest.raises(error, match=cause):
        local.far.receive(1, bad)


@each_protocol
def test_a_buffer_lives_while_in_flight_and_no_longer(pair, wrap):
    source = np.frombuffer(noise(LONG), np.uint8).copy()
    alive = weakref.ref(source)
    pair.endpoint.send(1, wrap(source))
    del source
    gc.collect()
    assert alive() is not None
    assert pair.far.receive_bytes(1).wait().data == noise(LONG)
    eventually(lambda: pair.near.flush().wait() or alive() is None)


def test_a_buffer_cannot_be_resized_until_its_request_is_over(pair):
    buffer = bytearray(4)
    with memoryview(buffer) as view:
        receive = pair.far.receive(1, view)
    assert is_exported(buffer)
    pair.endpoint.send(1, b"data")
    receive.wait()
    assert not is_exported(buffer)
    assert buffer == b"data"


def test_a_region_holds_its_buffer_until_it_and_its_parts_have_gone(local):
    buffer = bytearray(8)
    with local.far_context.map(buffer) as region:
        view = region.view()
    with pytest.raises(rucx.AccessError, match="closed"):
        region.pack_key()
    assert is_exported(buffer)
    view[0] = 9
    view.release()
    assert not is_exported(buffer)
    assert buffer[0] == 9
