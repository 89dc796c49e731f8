"""What contrib/install and contrib/deb lay out runs a real job, and leaves any other UCX alone."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import BUILT, HERE, MPICH, OPEN_MPI, Command, execute, only, run_on_rucx

pytestmark = pytest.mark.install
CONTRIB = HERE.parents[1] / "contrib"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def refusal_of(*command: str | Path) -> str:
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    assert result.returncode != 0
    return result.stderr


@pytest.fixture(scope="module")
def prefix(tmp_path_factory: pytest.TempPathFactory) -> Path:
    prefix = tmp_path_factory.mktemp("prefix")
    output_of(CONTRIB / "install", prefix)
    return prefix


def check_all_to_all(rucx_run: Path, folder: Path) -> None:
    command: Command = [*OPEN_MPI.launcher, "-np", "2", rucx_run, BUILT / "alltoall"]
    job = run_on_rucx(command, only("shm"), folder, processes=2)
    job.assert_carried("shm", at_least=2 * job.verified_bytes())


def test_an_installed_prefix_runs_open_mpi(prefix: Path, tmp_path: Path) -> None:
    check_all_to_all(prefix / "bin/rucx-run", tmp_path)


def test_rucx_run_leaves_the_one_sided_component_alone(prefix: Path) -> None:
    settings = output_of("env", "-u", "OMPI_MCA_osc", prefix / "bin/rucx-run", "env")
    assert "OMPI_MCA_pml=ucx" in settings
    assert "OMPI_MCA_osc" not in settings


def test_rucx_run_beats_an_rpath(prefix: Path, tmp_path: Path) -> None:
    rpath = f"-Wl,--disable-new-dtags,-rpath,{os.environ['RUCX_UCX_PREFIX']}/lib"
    output_of("mpicc.mpich", HERE / "programs/alltoall.c", rpath, "-o", tmp_path / "program")
    loaded = execute(["ldd", "program"], {"LD_LIBRARY_PATH": f"{prefix}/lib"}, tmp_path)
    assert f"libucp.so.0 => {os.environ['RUCX_UCX_PREFIX']}" in loaded

    command: Command = [*MPICH.launcher, "-np", "2", prefix / "bin/rucx-run", "./program"]
    job = run_on_rucx(command, only("shm"), tmp_path, processes=2)
    job.assert_carried("shm", at_least=2 * job.verified_bytes())


def test_nothing_installed_needs_libibverbs_to_start(prefix: Path) -> None:
    for name in ("bin/ucx_info", "bin/ucx_perftest", "lib/libucp.so.0"):
        needed = output_of("readelf", "--dynamic", prefix / name)
        assert "libc.so" in needed
        assert "verbs" not in needed and "rdma" not in needed, name


def test_installing_again_is_allowed(prefix: Path) -> None:
    (prefix / "bin/ucx_perftest").unlink()
    output_of(CONTRIB / "install", prefix)
    assert (prefix / "bin/ucx_perftest").exists()


def test_install_refuses_to_replace_another_ucx(tmp_path: Path) -> None:
    theirs = tmp_path / "lib/libucp.so.0"
    theirs.parent.mkdir()
    theirs.write_text("UCX")
    assert f"{theirs} belongs to another UCX" in refusal_of(CONTRIB / "install", tmp_path)
    assert theirs.read_text() == "UCX"


def test_rucx_run_refuses_to_start_without_its_libraries() -> None:
    assert "libucp.so.0 is missing" in refusal_of(CONTRIB / "rucx-run", "true")


def test_the_debian_package_keeps_to_itself_and_runs_open_mpi(tmp_path: Path) -> None:
    package = output_of(CONTRIB / "deb", tmp_path).strip()
    tree = tmp_path / "tree"
    output_of("dpkg-deb", "--extract", package, tree)

    ours = (tree / "usr/lib/rucx", tree / "usr/share/doc/rucx")
    files = (path for path in tree.rglob("*") if not path.is_dir())
    elsewhere = [path for path in files if not any(map(path.is_relative_to, ours))]
    assert elsewhere == [tree / "usr/bin/rucx-run"]
    assert "ucx" not in output_of("dpkg-deb", "--field", package, "Depends")
    check_all_to_all(elsewhere[0], tmp_path)
