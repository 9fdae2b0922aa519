"""Finds, loads and calls the functions that --filter-function names."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash

from preshuffle.errors import DataError, UsageError
from preshuffle.messages import printable


class FunctionCode(msgspec.Struct, frozen=True):
    """A function's module as it was at launch. `local` if it is from the current folder."""

    target: str
    local: bool
    code: bytes


def find_function(target: str) -> FunctionCode:
    """Finds module:name in the current folder, or else among the installed modules."""
    module = target.partition(":")[0]
    importlib.invalidate_caches()
    try:
        path = os.path.join(*module.split("."))
        local = any(map(os.path.isfile, [f"{path}.py", f"{path}/__init__.py"]))
        spec = importlib.util.find_spec(f"{_folder_package()}.{module}" if local else module)
    except Exception as error:
        raise _cannot_load(target, error) from error
    if spec is None or not spec.has_location or spec.origin is None:
        raise UsageError(
            f"--filter-function {target}: no module file {module!r} in the current folder or "
            "among the installed packages"
        )
    with open(spec.origin, "rb") as file:
        source = FunctionCode(target, local, file.read())
    UserFunction(source)
    return source


class UserFunction:
    """The function of a `FunctionCode`, loaded in this process."""

    def __init__(self, source: FunctionCode) -> None:
        self._target = source.target
        module_name, _, self.name = source.target.partition(":")
        try:
            if source.local:
                module = _run(module_name, source.code)
            else:
                module = importlib.import_module(module_name)
        except (Exception, SystemExit) as error:
            raise _cannot_load(source.target, error) from error
        function = getattr(module, self.name, None)
        if not callable(function):
            raise UsageError(
                f"--filter-function {source.target}: {module_name} has no function {self.name!r}"
            )
        self._function: Callable[[str, dict[str, Any]], object] = function

    def keeps(self, text: str, record: dict[str, Any], line: int) -> bool:
        try:
            verdict = self._function(text, record)
        except (Exception, SystemExit) as error:
            raise self._failure(line, f"raised {_describe(error)}") from error
        # A forgotten `return` must not drop documents.
        if not isinstance(verdict, bool | np.bool_):
            raise self._failure(line, f"returned {verdict!r:.60}, not True or False")
        return bool(verdict)

    def _failure(self, line: int, problem: str) -> DataError:
        return DataError(printable(f"line {line}: --filter-function {self._target} {problem}"))


def _run(module_name: str, code: bytes) -> types.ModuleType:
    """Runs the code read at launch, so an edit during a build cannot split its verdicts."""
    name = f"{_folder_package()}.{module_name}"
    path = os.path.abspath(os.path.join(*module_name.split(".")))
    path = f"{path}/__init__.py" if os.path.isfile(f"{path}/__init__.py") else f"{path}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    return module


def _folder_package() -> str:
    """Makes the current folder a package of a private name, and returns the name.

    On sys.path, a user's pipeline.py or transforms.py would hide the packages of those names.
    """
    folder = os.getcwd()
    name = f"_preshuffle_folder_{xxhash.xxh3_64_hexdigest(os.fsencode(folder))}"
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [folder]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    if _LAST_RESORT not in sys.meta_path:
        sys.meta_path.append(_LAST_RESORT)
    _LAST_RESORT.folder = folder
    return name


class _Neighbours:
    """Lets the user's module import the files beside it, under names that nothing else has."""

    folder = ""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None, /
    ) -> importlib.machinery.ModuleSpec | None:
        if path is not None:
            return None
        return importlib.machinery.PathFinder.find_spec(name, [self.folder])


_LAST_RESORT = _Neighbours()


def _cannot_load(target: str, error: BaseException) -> UsageError:
    return UsageError(printable(f"--filter-function {target} fails to load: {_describe(error)}"))


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.200}"
