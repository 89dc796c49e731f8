"""DLPack tensors in CUDA memory, on the double of the driver that RUCX_CUDA_DOUBLE names.

Its device pointers fault when the host touches them. Each test loads it in a process of its own.
"""

import ctypes
import os
from ctypes import byref, c_size_t, c_void_p

import pytest
import rucx
from support import Pair, eventually, noise

CUDA, ROCM = 2, 10
Destructor = ctypes.CFUNCTYPE(None, c_void_p)
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, Destructor)(
    ("PyCapsule_New", ctypes.pythonapi)
)
CAPSULE_NAME = b"dltensor"


class ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("dimensions", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


class Tensor:
    """Bytes on the GPU, which start a little way into their allocation. It counts its exports."""

    OFFSET = 256

    def __init__(self, driver, data, device_type=CUDA):
        self.driver, self.size, self.exports, base = driver, len(data), 0, c_void_p()
        assert driver.cuMemAlloc_v2(byref(base), c_size_t(self.OFFSET + self.size)) == 0
        self.start = c_void_p(base.value + self.OFFSET)
        assert driver.cuMemcpy(self.start, data, c_size_t(self.size)) == 0
        shape = ctypes.pointer(ctypes.c_int64(self.size))
        self.managed = ManagedTensor(base, device_type, 0, 1, 1, 8, 1, shape, None, self.OFFSET)
        self.destructor = Destructor(self.give_back)

    def __dlpack__(self):
        self.exports += 1
        return new_capsule(ctypes.addressof(self.managed), CAPSULE_NAME, self.destructor)

    def give_back(self, _capsule):
        self.exports -= 1

    def read(self):
        out = ctypes.create_string_buffer(self.size)
        assert self.driver.cuMemcpy(out, self.start, c_size_t(self.size)) == 0
        return out.raw


def start_driver():
    driver, context = ctypes.CDLL(os.environ["RUCX_CUDA_DOUBLE"]), c_void_p()
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    return driver


def move_tensors(transport):
    driver, pair = start_driver(), Pair(f"{transport},cuda")
    for size in (100, 1 << 20):
        source, target = Tensor(driver, noise(size)), Tensor(driver, bytes(size))
        pair.endpoint.send(1, source)
        assert source.exports == 1 or size == 100
        pair.far.receive(1, target).wait()
        assert target.read() == noise(size)
        eventually(lambda: pair.near.flush().wait() or source.exports == target.exports == 0)  # noqa: B023

    pool = Tensor(driver, bytes(3 * 4096))
    region = pair.far_context.map(pool, "")
    with pytest.raises(rucx.BadBufferError, match="CUDA memory"):
        region.view()
    lease = pair.back.grant_pages(region, [2, 0], 4096, "w")
    del region
    key = pair.endpoint.unpack_key(lease.key)
    pair.endpoint.put_batch(
        rucx.Batch.pages(pair.near_context.map(source), key, [0, 1], [0, 1], 4096)
    ).wait()
    assert pool.exports == 1
    lease.revoke().wait()
    assert pool.read() == noise(size)[4096:8192] + bytes(4096) + noise(size)[:4096]
    eventually(lambda: pair.far.flush().wait() or pool.exports == 0)
    print("moved")


def test_tensors_are_buffers_and_regions_and_are_given_back(spawn, transport):
    assert spawn(move_tensors, transport).finish() == "moved"


def refuse_tensors():
    driver, pair = start_driver(), Pair("shm")
    cuda, rocm = Tensor(driver, b"data"), Tensor(driver, b"data", ROCM)
    with pytest.raises(rucx.UnsupportedError, match="UCX_TLS"):
        pair.endpoint.send(1, cuda)
    with pytest.raises(rucx.BadBufferError, match="device type 10"):
        pair.endpoint.send(1, rocm)
    print(cuda.exports, rocm.exports)


def test_memory_that_no_transport_reaches_is_refused(spawn):
    assert spawn(refuse_tensors).finish() == "0 0"
