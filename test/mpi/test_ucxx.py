"""UCXX and Dask from a plain `pip install`, which brings a UCX of its own that must lose to rucx.

Of UCXX's own tests, only those of its Dask module are published with it.
"""

import re
from pathlib import Path

import pytest
from harness import (
    HERE,
    HOST_TRANSPORTS,
    LOOPBACK_ONLY,
    PREFIX,
    RUCX_RUN,
    Command,
    Job,
    execute,
    installed,
    only,
    run_on_rucx,
)

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("transport", HOST_TRANSPORTS)]
SETTINGS = {"UCXPY_IFNAME": "lo", "PYTHONDONTWRITEBYTECODE": "1"}
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
DASK = {"PYTHONPATH": str(HERE / "programs/dask")}


def run_python(
    arguments: Command, settings: dict[str, str], folder: Path, processes: int | None
) -> Job:
    command: Command = [*LOOPBACK_ONLY, RUCX_RUN, installed("ucxx/bin/python"), *arguments]
    return run_on_rucx(command, {**SETTINGS, **settings}, folder, processes)


# Where there is a UCC, rucx-run sets no library path, and the wheel then loads its own libraries.
@pytest.mark.parametrize("path", ["", "-u LD_LIBRARY_PATH"], ids=["alone", "beside the wheel's"])
def test_ucxx_echoes_each_kind_of_message(path: str, transport: str, tmp_path: Path) -> None:
    python: Command = [*LOOPBACK_ONLY, RUCX_RUN, "env", *path.split(), installed("ucxx/bin/python")]
    command: Command = [*python, HERE / "programs/ucxx_echo.py"]
    job = run_on_rucx(command, {**SETTINGS, **only(transport)}, tmp_path, processes=2)
    job.assert_carried(transport, at_least=job.verified_bytes())


def test_ucxx_settings_closes_and_failures(transport: str, tmp_path: Path) -> None:
    tests: Command = [*PYTEST, HERE / "programs/ucxx_cases.py"]
    job = run_python(tests, only(transport), tmp_path, processes=None)
    job.assert_carried(transport, at_least=1 << 20)
    # They ask only for what the wheel's UCX does, which needs TCP for a listener.
    if transport == "tcp":
        on_ucx: Command = [*LOOPBACK_ONLY, installed("ucxx/bin/python"), *tests]
        execute(on_ucx, {**SETTINGS, **only(transport)}, tmp_path)


@pytest.mark.parametrize("progress", ["blocking", "polling", "thread", "thread-polling"])
@pytest.mark.parametrize("backend", ["ucxx-core", "ucxx-async"])
def test_ucxx_own_benchmark(backend: str, progress: str, transport: str, tmp_path: Path) -> None:
    size, count = 1 << 20, 10
    options = f"--backend {backend} --progress-mode {progress} -n {size} --n-iter {count}"
    arguments = ["-m", "ucxx.benchmarks.send_recv", "-s", "127.0.0.1", *options.split()]
    job = run_python(arguments, only(transport), tmp_path, processes=2)
    job.assert_carried(transport, at_least=2 * size * count)


def test_ucxx_own_tests_of_its_dask_module(transport: str, tmp_path: Path) -> None:
    (suite,) = installed("ucxx/lib").glob("python*/site-packages/distributed_ucxx/tests")
    # One dials an address outside the namespace, and the other needs a GPU without saying so.
    wanted = "not test_ucxx_unreachable and not test_ucx_config_w_env_var"
    settings = {**DASK, **only(transport)}
    job = run_python([*PYTEST, suite, "-k", wanted], settings, tmp_path, processes=None)
    job.assert_carried(transport, at_least=100_000)
    # The rest skip themselves: they are slow, or want a GPU or its packages.
    passed = re.search(r"^(\d+) passed", job.output, re.MULTILINE)
    assert passed and int(passed[1]) >= 25


def test_a_dask_shuffle(transport: str, tmp_path: Path) -> None:
    settings = {**DASK, **only(transport)}
    # Dask's workers end without destroying UCX's, so only the client and scheduler report.
    job = run_python([HERE / "programs/dask_shuffle.py"], settings, tmp_path, processes=1)
    assert job.output.count(f"a worker has {{'{PREFIX.resolve()}/lib/libucp.so.0'}}") == 2
    job.assert_carried(transport, at_least=2 * job.verified_bytes())
