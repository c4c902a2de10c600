"""Named workloads: functions that build a graph from the arguments in a log's workload key."""

import inspect
import json
import runpy
import traceback
from collections.abc import Callable
from typing import Any

from costmodel.errors import CostModelError, suggestion
from costmodel.files import PathLike, read_bytes
from costmodel.graph.graph import Graph

LIBRARY = "costmodel."
"""The prefix of the library's operators in a workload key, which keeps them apart from users' names."""

registered: dict[str, Callable[..., Any]] = {}


def register_workload(name: Any, function: Callable[..., Any] | None = None, override: bool = True) -> Any:
    """Register a function that returns a graph's tensors, under its own name or a given one. Use it as a decorator."""
    if callable(name):
        name, function = name.__name__, name
    if function is None:
        return lambda function: register_workload(name, function, override)
    if name in registered and not override:
        raise CostModelError(f"The workload {name!r} is already registered. Choose another name.")
    registered[name] = function
    return function


def load_workloads(path: PathLike) -> None:
    """Run a Python file of the user's for the workloads that it registers."""
    read_bytes(path)
    try:
        runpy.run_path(str(path), run_name="costmodel_workloads")
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise CostModelError(
            f"{path}:{line}: {type(error).__name__}: {error}. A workloads file imports `te` from costmodel "
            "and marks its functions with @te.register_workload."
        ) from error


def _functions() -> dict[str, Callable[..., Any]]:
    from costmodel.graph import operators  # which is written in the language that exports this module's decorator

    return {LIBRARY + name: getattr(operators, name) for name in operators.__all__} | registered


def workload(name: str, /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of a registered workload or, failing that, of a library operator.

    >>> workload("matmul", n=64, m=32, k=16).flops
    65536
    """
    functions = _functions()
    full = name if name in functions else LIBRARY + name
    if full not in functions:
        known = [key.removeprefix(LIBRARY) for key in functions]
        raise CostModelError(f"There is no operator or workload {name!r}. {suggestion(name, known)}")
    signature = inspect.signature(functions[full])
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(
            p.name if p.default is p.empty else f"{p.name}={p.default}" for p in signature.parameters.values()
        )
        raise CostModelError(f"{name}: {error}. It takes: {takes}.") from error
    bound.apply_defaults()
    try:
        tensors = functions[full](*bound.args, **bound.kwargs)
        return Graph(tensors, key=json.dumps([full, *bound.args, *bound.kwargs.values()]))
    except CostModelError:
        raise
    except Exception as error:
        raise CostModelError(
            f"{name}{bound.args} raised {type(error).__name__}: {error}. Check its arguments and their order."
        ) from error


def workload_of_key(key: str) -> Graph | None:
    """The graph that a key `[name, arguments...]` names; None if nothing is registered under that name."""
    try:
        parts = json.loads(key)
    except (ValueError, RecursionError):
        return None
    if not (isinstance(parts, list) and parts and isinstance(parts[0], str) and parts[0] in _functions()):
        return None
    args = [tuple(part) if isinstance(part, list) else part for part in parts[1:]]
    parameters = inspect.signature(_functions()[parts[0]]).parameters.values()
    named = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    cut = len(args) - len(named)
    return Graph(workload(parts[0], *args[:cut], **dict(zip(named, args[cut:]))).tensors, key=key)
