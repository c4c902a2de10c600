"""The examples in docstrings run, and every public name has one."""

import doctest
import importlib
from pathlib import Path

import pytest

import costmodel

ROOT = Path(costmodel.__file__).parent
MODULES = sorted(
    ".".join(("costmodel", *path.relative_to(ROOT).with_suffix("").parts))
    for folder in (ROOT, ROOT / "features", ROOT / "training")  # the last two are links
    for path in folder.rglob("*.py")
    if ">>> " in path.read_text()
)


@pytest.mark.parametrize("name", dict.fromkeys(MODULES))
def test_the_examples_run(name, tmp_path, monkeypatch):
    if name.startswith("costmodel.tvm"):
        pytest.importorskip("tvm_ffi")
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("package", ["costmodel", "costmodel.triton", "costmodel.tvm"])
def test_every_public_name_has_an_example(package):
    if package.endswith("tvm"):
        pytest.importorskip("tvm_ffi")
    module = importlib.import_module(package)
    assert [name for name in module.__all__ if ">>> " not in getattr(module, name).__doc__] == []
