"""Two Dask workers turn an array's rows into its columns by a peer-to-peer shuffle over UCXX."""

import re
from pathlib import Path

import dask.array  # type: ignore[import-not-found]
import numpy
from distributed import Client, LocalCluster  # type: ignore[import-not-found]

SIDE, PARTS = 2048, 8


def libraries() -> set[str]:
    return set(re.findall(r"/\S*/libucp\.so\S*", Path("/proc/self/maps").read_text()))


if __name__ == "__main__":
    expected = numpy.random.default_rng(1).random((SIDE, SIDE))
    rows = dask.array.from_array(expected, chunks=(SIDE // PARTS, SIDE))
    place = {"protocol": "ucx", "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **place) as cluster,
        Client(cluster) as client,
    ):
        columns = client.persist(rows).rechunk((SIDE, SIDE // PARTS), method="p2p")
        assert any("p2p" in str(key) for key in columns.dask)
        columns = client.persist(columns)
        assert (columns.compute() == expected).all()
        assert all(client.has_what().values()), "a worker took no part"
        for paths in client.run(libraries).values():
            print("a worker has", paths)
    print(f"verified {expected.nbytes} bytes")
