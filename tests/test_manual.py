"""Every Python block of the manual, and every example, runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import costmodel

ROOT = Path(__file__).parent.parent
BLOCKS = {
    page.name: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
PROGRAMS = {name: code for name, code in BLOCKS.items() if code} | {
    path.name: path.read_text() for path in sorted((ROOT / "examples").glob("*.py"))
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_code_runs(name, tmp_path):
    if "tvm" in name:
        pytest.importorskip("tvm_ffi")
    (script := tmp_path / "script.py").write_text(PROGRAMS[name])
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in costmodel.__all__ if not re.search(rf"`{name}\b", text)] == []
