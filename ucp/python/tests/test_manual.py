"""The example, and the code in the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support import PATIENCE

PACKAGE = Path(__file__).resolve().parents[1]


def run(*arguments, **settings):
    command, environment = [sys.executable, "-W", "error", *arguments], os.environ | settings
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_survives_its_peers_death(transport):
    output = run(PACKAGE / "examples/kv_transfer.py", UCX_TLS=transport)
    assert output.count(f"over {transport}, all correct") == 6
    (landed,) = re.findall(r"prompt 3: prefill died after (\d+) of 256 pages", output)
    assert 0 < int(landed) < 256


def test_the_manuals_code_runs(transport):
    manual = (PACKAGE / "../../docs/python.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)
    assert len(blocks) >= 5
    assert run("-c", "\n".join([*blocks, "print('ran')"]), UCX_TLS=f"{transport},self") == "ran\n"
