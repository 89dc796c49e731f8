"""The programs that come with UCX: io_demo from conda-forge, and the examples from source."""

import os
import re
import shutil
import string
from pathlib import Path

import pytest
from harness import (
    HERE,
    HOST_TRANSPORTS,
    PORT,
    PREFIX,
    Command,
    execute,
    only,
    run_on_rucx,
    server_and_client,
)

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("transport", HOST_TRANSPORTS)]
UCX = Path(os.environ["RUCX_UCX_PREFIX"])
SIZE = 100_000
# What the examples send: the alphabet, over and over.
TEXT = (string.ascii_uppercase * SIZE)[: SIZE - 1]


@pytest.mark.parametrize("libucs", ["rucx", "ucx"])
@pytest.mark.parametrize("options", ["", "-A", "-z"], ids=["tag", "active", "registered"])
def test_io_demo(options: str, libucs: str, transport: str, tmp_path: Path) -> None:
    # Its RPATH gives it UCX's libucs, which a copy beside only its C++ runtime does not find.
    program = UCX / "bin/io_demo"
    if libucs == "rucx":
        for name in ("bin/io_demo", "lib/libstdc++.so.6", "lib/libgcc_s.so.1"):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            shutil.copy(UCX / name, tmp_path / name)
        program = tmp_path / "bin/io_demo"
    # With -q, it checks each byte.
    both, count, least = f"-p {PORT} -q -d 1K:1M {options}", 400, 1024
    client = f"{both} -o read,write -w 8 -i {count} 127.0.0.1"
    command = server_and_client([program], both, client, stop="INT")
    job = run_on_rucx(command, only(transport), tmp_path, processes=2)
    assert "Client exit with status 'OK'" in job.output
    job.assert_carried(transport, at_least=count * least)


@pytest.fixture(scope="module")
def examples(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("examples")
    places = [f"-DCMAKE_PREFIX_PATH={PREFIX}", f"-DEXAMPLES={UCX}/share/ucx/examples"]
    execute(["cmake", *places, HERE / "programs/examples"], {}, folder)
    execute(["cmake", "--build", "."], {}, folder)
    # Debian's UCX is installed too, and would make up for a missing header.
    dependencies = "".join(path.read_text() for path in folder.rglob("*.c.o.d"))
    assert set(re.findall(r"(\S+)/include/uc[pstm]/", dependencies)) == {str(PREFIX)}
    return folder


def run_example(command: Command, receiver: str, transport: str, folder: Path, ends: int) -> None:
    job = run_on_rucx(command, only(transport), folder, processes=ends)
    printed = job.output if receiver == "client" else (folder / "server").read_text()
    assert "UCP TEST SUCCESS" in printed
    assert TEXT in printed
    job.assert_carried(transport, at_least=SIZE)


@pytest.mark.parametrize("mode", ["-b", "-w", "-f"], ids=["poll", "wait", "descriptor"])
def test_the_hello_world_example(mode: str, examples: Path, transport: str, tmp_path: Path) -> None:
    both = f"-p {PORT} -s {SIZE} {mode}"
    command = server_and_client([examples / "ucp_hello_world"], both, f"{both} -n 127.0.0.1")
    run_example(command, "client", transport, tmp_path, ends=2)


@pytest.mark.parametrize("api", ["stream", "tag", "am"])
def test_the_client_server_example(
    api: str, examples: Path, transport: str, tmp_path: Path
) -> None:
    both = f"-p {PORT} -s {SIZE} -c {api}"
    program = ["stdbuf", "--output=L", str(examples / "ucp_client_server")]
    command = server_and_client(program, f"{both} -l 127.0.0.1", f"{both} -a 127.0.0.1", "TERM")
    # The server never destroys its worker, so only the client reports.
    run_example(command, "server", transport, tmp_path, ends=1)
