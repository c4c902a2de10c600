"""Reading text as people save it, and writing files so that a crash never leaves half of one."""

import codecs
import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from costmodel.errors import CostModelError

PathLike = str | os.PathLike[str]

DATASET = "costmodel-dataset.json"
"""The file that marks a folder as a data set."""


def encoding_of(start: bytes) -> str:
    """UTF-16 if the bytes open with its mark, as files from PowerShell do; else UTF-8, with or without a mark."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_bytes(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise CostModelError(f"{path}: cannot read it ({error.strerror}). Check the path.") from error


def read_text(path: PathLike) -> str:
    data = read_bytes(path)
    try:
        return data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CostModelError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error


@contextmanager
def atomic(path: PathLike) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only once it is whole and on disk."""
    path = Path(path)
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CostModelError(
            f"{path}: cannot write it ({error.strerror}). Any earlier file is untouched; "
            "free some space or choose another path."
        ) from error


def check_writable(path: PathLike) -> None:
    """Fail now, not after the work whose result is to go there."""
    folder = next(parent for parent in Path(path).absolute().parents if os.path.exists(parent))
    if os.path.isdir(path) or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise CostModelError(f"{path}: cannot write a file there. Choose another path.")


def write(path: PathLike, content: str | bytes) -> None:
    """Write a whole file atomically."""
    with atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def resumable(path: PathLike) -> Iterator[None]:
    """Around writing that a rerun takes up again: a failure becomes a message that says so."""
    try:
        yield
    except OSError as error:
        raise CostModelError(
            f"{path}: cannot write it ({error.strerror}). Finished work is safe; free some space or correct "
            "the path, and run the same command again to go on."
        ) from error


@contextmanager
def claimed(folder: Path, transient: bool = False) -> Iterator[None]:
    """Keep other runs out of a folder. The claim ends with the process, however that ends.

    A `transient` folder is removed afterwards, if it is empty.
    """
    lock = folder / ".lock"
    with resumable(folder):
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        with resumable(folder):
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(handle), lock.stat()):  # its last holder has just removed it
                    raise BlockingIOError
            except (BlockingIOError, FileNotFoundError):
                raise CostModelError(
                    f"{folder}: another run is writing here. Wait for it to end, or choose another output."
                ) from None
        try:
            yield
        finally:
            if transient:
                with suppress(OSError):
                    lock.unlink()
                    folder.rmdir()
    finally:
        os.close(handle)
