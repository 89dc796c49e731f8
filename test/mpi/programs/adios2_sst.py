"""An ADIOS2 writer streams arrays to a reader, through SST's UCX data plane.

The reader gets each step from the writer's memory. The writer never makes progress on its worker.
"""

import subprocess
import sys
from typing import Any

import adios2  # type: ignore[import-not-found]
import numpy

STEPS = 3
SIZES = (8, 3000, 300_000, 16 << 20)


def payload(step: int, size: int) -> Any:  # noqa: ANN401
    return numpy.random.default_rng([step, size]).integers(256, size=size, dtype=numpy.uint8)


def open_stream(adios: Any, mode: str) -> Any:  # noqa: ANN401
    io = adios.declare_io("io")
    io.set_engine("SST")
    # A preloaded step would go by the control plane's sockets.
    io.set_parameters({"DataTransport": "UCX", "SpeculativePreloadMode": "OFF"})
    return adios2.Stream(io, "stream", mode)


def write() -> None:
    adios = adios2.Adios()
    with open_stream(adios, "w") as stream:
        for step in range(STEPS):
            stream.begin_step()
            for size in SIZES:
                stream.write(f"array{size}", payload(step, size), [size], [0], [size])
            stream.end_step()


def read() -> None:
    adios, verified = adios2.Adios(), 0
    with open_stream(adios, "r") as stream:
        for step, _ in enumerate(stream.steps()):
            for size in SIZES:
                found = stream.read(f"array{size}")
                assert numpy.array_equal(found, payload(step, size)), (step, size)
                verified += size
    assert verified == STEPS * sum(SIZES), verified
    print(f"verified {verified} bytes")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        write()
    else:
        writer = subprocess.Popen([sys.executable, __file__, "write"])
        try:
            read()
            assert writer.wait() == 0, writer.returncode
        finally:
            writer.kill()
