"""JUCX's own tests. It is built against rucx, and takes its internal headers from UCX's source."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import pytest
from harness import (
    HERE,
    HOST_TRANSPORTS,
    PREFIX,
    RUCX_RUN,
    Command,
    execute,
    installed,
    only,
    run_on_rucx,
)

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("transport", HOST_TRANSPORTS)]
JUNIT = "/usr/share/java/junit4.jar"


@pytest.fixture(scope="module")
def classes(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder, ucx = tmp_path_factory.mktemp("jucx"), installed("ucx-source")
    sources = ucx / "bindings/java/src"
    java = [path for path in sources.rglob("*.java") if "examples" not in path.parts]
    execute(
        ["javac", "-cp", JUNIT, "-d", ".", "-h", ".", HERE / "programs/Cuda.java", *java],
        {},
        folder,
    )

    jdk = Path(shutil.which("javac") or "").resolve().parents[1]
    includes = [folder, jdk / "include", jdk / "include/linux", PREFIX / "include", ucx / "src"]
    machine = {"x86_64": "amd64"}.get(os.uname().machine, os.uname().machine)
    compiler: Command = [
        *("g++", "-shared", "-fPIC", "-w", "-o", f"libjucx_{machine}.so"),
        *(f"-I{path}" for path in includes),
        *sources.glob("main/native/*.cc"),
        *(f"-L{PREFIX}/lib", "-lucp", "-lucs", "-Wl,--no-undefined"),
    ]
    execute(compiler, {}, folder)
    return folder


def junit(classes: Path, names: Iterable[str], *launcher: str | Path) -> Command:
    """A command that succeeds whatever the tests do. Their listeners want more than loopback."""
    java = ["java", "-cp", f"{classes}:{JUNIT}", "org.junit.runner.JUnitCore", *sorted(names)]
    return [HERE / "two-hosts", "sh", "-c", '"$@" || true', "sh", *launcher, *java]


def failures(output: str) -> set[tuple[str, str]]:
    return set(re.findall(r"^\d+\) (\w+)\((.*)\)$", output, re.MULTILINE))


def test_jucx_own_tests(classes: Path, transport: str, tmp_path: Path) -> None:
    names = [f"org.openucx.jucx.{path.stem}" for path in classes.rglob("Ucp*Test.class")]
    settings = {**only(transport), "UCX_NET_DEVICES": "lo,veth0"}
    job = run_on_rucx(junit(classes, names, RUCX_RUN), settings, tmp_path, processes=1)
    assert re.search(r"^(OK \(|Tests run: )31\b", job.output, re.MULTILINE)
    job.assert_carried(transport, at_least=10_000)

    if failed := failures(job.output):
        settings["LD_LIBRARY_PATH"] = f"{os.environ['RUCX_UCX_PREFIX']}/lib"
        on_ucx = execute(junit(classes, {name for _, name in failed}), settings, tmp_path)
        assert failed - failures(on_ucx) == set()
