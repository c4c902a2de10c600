"""Starting quickly: programs that XLA optimises less, and their traces kept on disk.

JAX's compilation cache saves the time of compiling, but it finds a program by its trace, which takes as long again to
make. So wherever that cache is on, joblib keeps the exported traces in a folder inside it.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import logging
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import jax
import joblib
import numpy as np

import costmodel
from costmodel.features.core.flags import cpu_options

_TRACED_PACKAGES = ("features", "model", "lowering", "schedule", "blocks", "npu")
"""The packages whose code a trace depends on."""
_TRACED_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision")

ArrayType = tuple[tuple[int, ...], np.dtype]

_start_other_work = ContextVar[Callable[[], object]]("start_other_work", default=lambda: None)


class StaticArgument(Hashable, Protocol):
    """Settings whose `repr` says all that a trace depends on, unless they name `parts` of a researcher's."""

    @property
    def parts(self) -> tuple[str, ...]: ...


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Static = TypeVar("Static", bound=StaticArgument)


@functools.cache
def jitted(function: Callable[..., Result], level: int, static: tuple[int, ...] = ()) -> Callable[..., Result]:
    """Jit a function at an optimisation level. Level 0 suits code that sees only a few schedules."""
    return jax.jit(function, static_argnums=static, compiler_options=_options(level))


def quickly_compiled(
    function: Callable[Concatenate[Static, Arguments], Result], level: int = 2
) -> Callable[Concatenate[Static, Arguments], Result]:
    """Jit a function for calls from the host whose start matters most. Its first argument is static.

    At the optimisation level 0 it compiles in a third of the time, and runs at a quarter of the speed.
    """

    @functools.cache
    def compiled(static: Static, tree: jax.tree_util.PyTreeDef, types: tuple[ArrayType, ...]) -> Callable[..., Result]:
        def of_leaves(*leaves: jax.Array) -> Result:
            args, kwargs = jax.tree.unflatten(tree, leaves)
            return function(static, *args, **kwargs)

        if _cache_folder() is None or static.parts:  # only the package's own code is known not to have changed
            return jax.jit(of_leaves, compiler_options=_options(level))
        key = (function.__module__, function.__name__, static, str(tree), types)
        program = jax.jit(_with_kept_trace(of_leaves, types, key), compiler_options=_options(level))
        _start_other_work.get()()
        return program

    def run(static: Static, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        leaves, tree = jax.tree.flatten((args, kwargs))
        types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        return compiled(static, tree, types)(*leaves)

    return run


@contextmanager
def while_compiling(work: Callable[[], object]) -> Iterator[None]:
    """Do some work on another thread if this block has to wait for XLA, which leaves Python idle.

    The block ends when the work has. The work may never start, and its errors are dropped, so it should only warm
    caches up.
    """
    thread = ThreadPoolExecutor(1)
    token = _start_other_work.set(functools.cache(lambda: thread.submit(work)))
    try:
        yield
    finally:
        _start_other_work.reset(token)
    thread.shutdown()


def _with_kept_trace(
    function: Callable[..., Result], types: tuple[ArrayType, ...], key: Hashable
) -> Callable[..., Result]:
    """The same function, from the trace that an earlier run exported, if one did."""

    def export() -> bytes:
        arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types]
        return bytes(jax.export.export(jax.jit(function))(*arguments).serialize())

    # Marked for the CPU, a trace would load LAPACK and SciPy, which none of ours calls. Its digest covers its platform.
    exported = dataclasses.replace(
        jax.export.deserialize(bytearray(kept(key, export))),
        platforms=("any",),
        disabled_safety_checks=(jax.export.DisabledSafetyCheck.platform(),),
    )

    def call(*leaves: jax.Array) -> Result:
        return exported.call(*leaves)

    call.__name__ = f"traced_{_digest(key)[:16]}"  # JAX names its cache's entry after this
    return call


def kept(key: object, make: Callable[[], Result]) -> Result:
    """What `make` gave for this key and this code in an earlier run. A missing or damaged result is made again."""
    folder = _cache_folder()
    if folder is None:
        return make()
    return _memory(folder)(_digest(key), make)


def _made(digest: str, make: Callable[[], Result]) -> Result:
    return make()


@functools.cache
def _memory(folder: Path) -> Callable[[str, Callable[[], Result]], Result]:
    # Compression brings a checksum. joblib's reader of zlib never returns from a file that has bytes past its end.
    memory = joblib.Memory(folder, compress=("xz", 1), verbose=0)
    cached = memory.cache(_made, ignore=["make"])
    cached._name = __name__  # the logger on which joblib reports a damaged entry, with a traceback
    logging.getLogger(__name__).setLevel(logging.ERROR)
    return cached


def _cache_folder() -> Path | None:
    """The folder for traces, if JAX's own cache is on and is a folder that we may write to."""
    root = jax.config.values["jax_compilation_cache_dir"]
    if jax.config.values["jax_enable_compilation_cache"] and root and os.access(root, os.W_OK):
        return Path(root, "costmodel-traces")
    return None


def _digest(key: object) -> str:
    settings = [jax.config.values[name] for name in _TRACED_SETTINGS]
    return hashlib.sha256(repr((key, _code_digest(), jax.default_backend(), settings)).encode()).hexdigest()


@functools.cache
def _code_digest() -> str:
    """A digest of our source and of the libraries' versions."""
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")]
    digest = hashlib.sha256(repr(versions).encode())
    for package in _TRACED_PACKAGES:
        for path in sorted(Path(costmodel.__file__).with_name(package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _options(level: int) -> dict[str, int] | None:
    """Our options for this level, if they apply here. XLA's options come and go between its versions."""
    options = cpu_options(level)

    def accepted() -> bool:
        try:
            jax.jit(lambda x: x, compiler_options=options).lower(0.0).compile()
        except jax.errors.JaxRuntimeError:
            return False
        return True

    if jax.default_backend() == "cpu" and kept(("options", options), accepted):
        return options
    return None
