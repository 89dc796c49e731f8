"""libfabric's ucx provider, configured and built against rucx."""

import shutil
from pathlib import Path

import pytest
from harness import (
    HOST_TRANSPORTS,
    PORT,
    PREFIX,
    execute,
    installed,
    only,
    run_on_rucx,
    server_and_client,
)

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("transport", HOST_TRANSPORTS)]


@pytest.fixture(scope="module")
def pingpong(tmp_path_factory: pytest.TempPathFactory) -> Path:
    tree = tmp_path_factory.mktemp("libfabric")
    shutil.copytree(installed("libfabric-source"), tree, dirs_exist_ok=True)
    options = ["--enable-only", f"--enable-ucx={PREFIX}", "--disable-static", "CFLAGS=-O0"]
    for step in (["./autogen.sh"], ["./configure", *options], ["make", "util/fi_pingpong"]):
        execute(step, {}, tree)
    return tree / "util/fi_pingpong"


@pytest.mark.parametrize("mode", ["msg", "tagged"])
def test_libfabric_pingpong(mode: str, pingpong: Path, transport: str, tmp_path: Path) -> None:
    # With -c, it checks each byte. Its sizes go up to 1 MiB.
    count = 5
    both = f"-p ucx -e rdm -m {mode} -c -I {count}"
    command = server_and_client([pingpong], f"{both} -B {PORT}", f"{both} -P {PORT} 127.0.0.1")
    # Left to itself, the provider wants an NVIDIA card.
    job = run_on_rucx(command, {**only(transport), "FI_UCX_DEVICES": "lo"}, tmp_path, processes=2)
    job.assert_carried(transport, at_least=2 * count << 20)
