"""Which libraries rucx-run gives a program, and what it says when it cannot give it rucx."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from harness import PREFIX, RUCX_RUN, execute

UCX_LIB = Path(os.environ["RUCX_UCX_PREFIX"]) / "lib"
OURS = PREFIX.resolve() / "lib"


@pytest.fixture
def ucc(tmp_path: Path) -> Path:
    """A folder with a libucc that, like the real one, needs an internal symbol of UCX's libucs."""
    (tmp_path / "ucc.c").write_text("extern char ucs_mpool_get; void *needed = &ucs_mpool_get;")
    library = ["-shared", "-fPIC", "-Wl,-soname,libucc.so.1", "-o", "libucc.so.1"]
    execute(["cc", "ucc.c", *library, f"-L{UCX_LIB}", "-lucs", runpath(UCX_LIB)], {}, tmp_path)
    return tmp_path


def runpath(*folders: Path, tags: str = "enable") -> str:
    return f"-Wl,--{tags}-new-dtags,-rpath,{':'.join(map(str, folders))}"


def loaded(folder: Path, flags: list[str], settings: dict[str, str]) -> dict[str, Path]:
    """The folder of each library of a program that is linked to libucp, libucs and libucc."""
    (folder / "main.c").write_text("int main(void) { return 0; }")
    libraries = [f"-L{UCX_LIB}", "-Wl,--no-as-needed", "-lucp", "-lucs", "libucc.so.1"]
    execute(["cc", "main.c", *libraries, *flags], {}, folder)
    trace = execute([RUCX_RUN, "./a.out"], {**settings, "LD_DEBUG": "files"}, folder)
    own = trace.rsplit("initialize program: ./a.out", 1)[0].rsplit("transferring control", 1)[-1]
    found = re.findall(r"calling init: (\S*)/lib(uc[psc])\.so", own)
    return {name: Path(place).resolve() for place, name in found}


@pytest.mark.parametrize("way", ["RPATH", "RUNPATH", "LD_LIBRARY_PATH"])
def test_ucc_keeps_the_real_libucs_beside_our_libucp(way: str, ucc: Path) -> None:
    flags = {"RPATH": [runpath(ucc, UCX_LIB, tags="disable")], "RUNPATH": [runpath(ucc, UCX_LIB)]}
    settings = {} if way in flags else {way: f"{ucc}:{UCX_LIB}"}
    expected = {"ucp": OURS, "ucs": UCX_LIB.resolve(), "ucc": ucc}
    assert loaded(ucc, flags.get(way, []), settings) == expected


def test_where_no_ucc_is_found_every_library_is_ours(ucc: Path) -> None:
    expected = {"ucp": OURS, "ucs": OURS, "ucc": OURS / "rucx"}
    assert loaded(ucc, [], {"LD_LIBRARY_PATH": str(UCX_LIB)}) == expected


def test_a_preloaded_ucx_is_refused_by_name() -> None:
    theirs = f"{UCX_LIB}/libucp.so.0"
    settings = {**os.environ, "LD_PRELOAD": theirs}
    ran = subprocess.run([RUCX_RUN, "true"], env=settings, stderr=subprocess.PIPE, text=True)
    assert ran.returncode == 125
    assert f"LD_PRELOAD has {theirs}, which would win over rucx" in ran.stderr


def test_it_may_run_itself(tmp_path: Path) -> None:
    assert execute([RUCX_RUN, RUCX_RUN, "echo", "twice"], {}, tmp_path) == "twice\n"
