"""Every Python block of the manual, and every example, runs."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import costmodel
from costmodel.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    page.name: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
    for page in PAGES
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


def shell_lines(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("costmodel ")]


def test_the_commands_of_the_training_tutorial_run(short_recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    costmodel.unpack_demo("data")
    for words in shell_lines(ROOT / "docs" / "train.md"):
        result = CliRunner().invoke(app, [*words, "--config", str(short_recipe)] if words[0] == "train" else words)
        assert result.exit_code == 0, (words, result.exception)
    assert (tmp_path / "my.model").exists()


def test_every_other_command_in_the_manual_parses():
    commands = [words for page in PAGES for words in shell_lines(page)]
    assert len(commands) > 20
    for name, *arguments in commands:
        get_command(app).commands[name].make_context(name, arguments)


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in costmodel.__all__ if not re.search(rf"`{name}\b", text)] == []
