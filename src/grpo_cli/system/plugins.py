"""Loads a user's function from `file.py:name`, `module:name` or `module.name`."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_cli.errors import UsageError, nearest
from grpo_cli.seeds import derive_seed


def split_target(target: str) -> tuple[str, str]:
    location, _, name = target.rpartition(":" if ":" in target else ".")
    if not location or not name.isidentifier() or (name == "py" and ":" not in target):
        raise UsageError(f"{target} names no function. Write it as file.py:name or module:name.")
    return location, name


def source_file(target: str) -> Path | None:
    """The file that defines the target, found without running it."""
    location, _ = split_target(target)
    if location.endswith(".py"):
        return Path(location)
    _see_working_directory()
    try:
        spec = importlib.util.find_spec(location)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


def load_function(target: str) -> Callable[..., Any]:
    location, name = split_target(target)
    if location.endswith(".py") and not Path(location).is_file():
        raise UsageError(f"{target}: there is no file {location}.")
    try:
        module = _import(location)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{location} could not be imported:\n{user_traceback(error)}") from None
    function = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise UsageError(f"{location} has no function {name}. {nearest(name, functions)}")
    return function


def user_traceback(error: BaseException) -> str:
    """The traceback without this package's frames, which would only hide the user's own."""
    ours = (str(Path(__file__).parents[1]), "<frozen")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return "".join(traceback.format_list(frames) + traceback.format_exception_only(error)).rstrip()


def _see_working_directory() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


@cache
def _import(location: str) -> ModuleType:
    if not location.endswith(".py"):
        _see_working_directory()
        return importlib.import_module(location)
    # The name is unique, so that a file called math.py shadows nothing. Its neighbours stay importable.
    spec = importlib.util.spec_from_file_location(f"user_{derive_seed(location)}", location)
    assert spec and spec.loader
    sys.path.append(str(Path(location).resolve().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
