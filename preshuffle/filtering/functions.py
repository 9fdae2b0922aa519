"""Finds, loads and calls the functions of the user's that rewrite or drop documents."""

import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from preshuffle.arrays import with_columns
from preshuffle.errors import UsageError
from preshuffle.formats import documents
from preshuffle.messages import printable


class FunctionCode(msgspec.Struct, frozen=True):
    """A function's module as it was at launch. `local` if it is from the current folder."""

    target: str
    local: bool
    code: bytes


def find_function(flag: str, target: str) -> FunctionCode:
    """Finds module:name in the current folder, or else among the installed modules."""
    module = target.partition(":")[0]
    importlib.invalidate_caches()
    try:
        path = os.path.join(*module.split("."))
        local = any(map(os.path.isfile, [f"{path}.py", f"{path}/__init__.py"]))
        spec = importlib.util.find_spec(f"{_folder_package()}.{module}" if local else module)
    except Exception as error:
        raise _cannot_load(flag, target, error) from error
    if spec is None or not spec.has_location or spec.origin is None:
        raise UsageError(
            f"{flag} {target}: no module file {module!r} in the current folder or "
            "among the installed packages"
        )
    with open(spec.origin, "rb") as file:
        source = FunctionCode(target, local, file.read())
    load_function(flag, source)
    return source


@dataclass(frozen=True)
class UserFunction:
    """A function of a text and its record. Errors call it `title`, and reasons `name`."""

    function: Callable[[str, dict[str, Any]], Any]
    title: str
    name: str

    def call(self, view: documents.View, row: int, kind: Any, wanted: str) -> Any:
        """Returns the result for one document, which must be of `kind`, in words `wanted`."""
        text, record = view.texts[row], view.records[row]
        try:
            result = self.function(text, record)
        except (Exception, SystemExit) as error:
            raise view.error(row, f"{self.title} raised {_describe(error)}") from error
        if not isinstance(result, kind):
            raise view.error(row, f"{self.title} returned {result!r:.60}, not {wanted}")
        return result


def load_function(flag: str, source: FunctionCode) -> UserFunction:
    module_name, _, name = source.target.partition(":")
    try:
        if source.local:
            module = _run(module_name, source.code)
        else:
            module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise _cannot_load(flag, source.target, error) from error
    if not callable(function := getattr(module, name, None)):
        raise UsageError(f"{flag} {source.target}: {module_name} has no function {name!r}")
    return UserFunction(function, f"{flag} {source.target}", name)


def map_documents(table: pa.Table, function: UserFunction) -> pa.Table:
    """Replaces each kept text by the function's result. None drops it, and leaves it as it was."""
    view = documents.View(table)
    unwanted, empty = np.zeros((2, len(table)), bool)
    for row in np.flatnonzero(documents.is_kept(table)).tolist():
        text = function.call(view, row, str | None, "a str or None")
        unwanted[row], empty[row] = text is None, text == ""
        if text is not None:
            view.texts[row] = text
    table = with_columns(table, text=documents.text_column(view.texts)[0])
    table = documents.drop(table, unwanted, f"map_{snake_case(function.name)}")
    return documents.drop(table, empty, "empty_text")


def snake_case(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_").lower()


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


def _cannot_load(flag: str, target: str, error: BaseException) -> UsageError:
    return UsageError(printable(f"{flag} {target} fails to load: {_describe(error)}"))


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.200}"
