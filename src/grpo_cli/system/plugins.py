"""Loads a user's function from `file.py:name`, `module:name` or `module.name`, and knows which files that ran."""

import ast
import contextlib
import dis
import importlib
import importlib.util
import inspect
import pickle
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from grpo_cli.errors import RunError, UsageError
from grpo_cli.messages import nearest
from grpo_cli.redaction import scrubbed
from grpo_cli.seeds import derive_seed
from grpo_cli.system.files import file_hash

T = TypeVar("T")
_OUR_PACKAGE = Path(__file__).parents[1]
_CLOCK_TICK = 0.02  # seconds by which a file's time may lag the clock
_users_roots: set[Path] = set()  # the folders from which the user's functions were imported
_added_to_path: set[str] = set()
_the_programs: set[str] = set()  # the modules that a calling program had imported, perhaps before their files changed


def split_target(target: str) -> tuple[str, str]:
    """The file or module, and the function's name."""
    location, _, name = target.rpartition(":" if ":" in target else ".")
    if not location or not name.isidentifier() or (name == "py" and ":" not in target):
        raise UsageError(f"{target} names no function. Write it as file.py:name or module:name.")
    return location, name


def source_file(target: str) -> Path | None:
    """The file that defines the target, found without running it."""
    location, _ = split_target(target)
    if location.endswith(".py"):
        return Path(location)
    _make_importable(Path.cwd())
    return _file_of(location)


def load_function(target: str) -> Callable[..., Any]:
    """Imports the target's file or module, once, and returns the function."""
    location, name = split_target(target)
    if location.endswith(".py") and not Path(location).is_file():
        raise UsageError(f"{target}: there is no file {location}.")
    try:
        module = _import(location)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{location} could not be imported:\n{user_traceback(error)}") from None
    follow_imports_from([_import_root(module)] if getattr(module, "__file__", None) else [])
    function = getattr(module, name, None)
    if isinstance(function, list | tuple):
        raise UsageError(f"{target} is a list. Name each of its items: '[{location}:first,{location}:second]'.")
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise UsageError(f"{location} has no function {name}. {nearest(name, functions)}")
    return function


def follow_imports_from(folders: Iterable[Path]) -> None:
    """Counts what is imported from these folders as the user's code."""
    _users_roots.update(folders)


def user_traceback(error: BaseException) -> str:
    """The traceback without this package's frames, which would only hide the user's own."""
    ours = (str(_OUR_PACKAGE), "<frozen")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return "".join(traceback.format_list(frames) + traceback.format_exception_only(error)).rstrip()


def call_users(target: str, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
    """Calls a user's code in this process. Its failure ends the command, with its own frames."""
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        raise RunError(f"{target} failed:\n{user_traceback(error)}") from None


def described(error: BaseException) -> str:
    """An error that users' code caused, as they should see it: our own message, or else their traceback."""
    return scrubbed(str(error) if isinstance(error, UsageError) else user_traceback(error))


def quoted_names(code: Any) -> list[str]:
    """Every name that a function's or a module's source has in quotes, by which it may read a row's columns."""
    try:
        return re.findall(r"""["']([\w .-]+)(?=["'])""", inspect.getsource(code))
    except (OSError, TypeError):  # it has no source
        return []


def uses_name(function: Any, name: str) -> bool:
    """Whether a callable's own code reads a variable or a key of this name. Many only list it as a parameter."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    loaded = [each.argval for each in dis.get_instructions(code) if "LOAD" in each.opname] if code else []
    return any(name in (each if isinstance(each, tuple) else [each]) for each in loaded)


@contextlib.contextmanager
def forgetting_users_modules() -> Iterator[None]:
    """Unloads the user's files that the block imports, so that the next run reads them anew, and shares no state."""
    path = list(sys.path)
    _the_programs.update(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - _the_programs:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if (
                isinstance(file, str)
                and any(map(Path(file).is_relative_to, _users_roots))
                and not is_installed(Path(file))
            ):
                del sys.modules[name]
        sys.path[:] = [folder for folder in sys.path if folder in path or folder not in _added_to_path]
        _users_roots.clear()
        _the_programs.clear()
        _import.cache_clear()
        _import_under_a_free_name.cache_clear()


class ImportedFiles:
    """Follows which of the user's files this process has imported: their functions' files, and those around them."""

    def __init__(self) -> None:
        self._seen, self._began = set(sys.modules), time.time() - _CLOCK_TICK

    def new_hashes(self) -> dict[str, str]:
        """The hash of each such file that was imported since the last call.

        Installed packages do not count. Nor do files written since this process began, such as a response that a
        reward saves in order to run it.
        """
        if len(sys.modules) == len(self._seen):
            return {}
        new, self._seen = sorted(set(sys.modules) - self._seen), set(sys.modules)
        names = (getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in new)
        return {
            str(file): file_hash(file)
            for file in (Path(name) for name in names if isinstance(name, str))
            if any(map(file.is_relative_to, _users_roots)) and not is_installed(file) and self._was_there(file)
        }

    def _was_there(self, file: Path) -> bool:
        return file.is_file() and not self._began < file.stat().st_mtime <= time.time()


def is_installed(file: Path) -> bool:
    in_library = file.is_relative_to(_OUR_PACKAGE) or file.is_relative_to(Path(ast.__file__).parent)
    return in_library or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _import_root(module: ModuleType) -> Path:
    """The folder from which the module's top-level package is imported."""
    file = Path(str(module.__file__))
    depth = module.__name__.count(".")
    return file.parents[depth + 1 if file.name == "__init__.py" else depth]


def _make_importable(folder: Path) -> None:
    """Last on the path, so that a user's file called math.py shadows nothing."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _added_to_path.add(str(folder))


def _file_of(module: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


@cache
def _import(location: str) -> ModuleType:
    """A file is imported under its own name where that is free, so that processes that it spawns can import it too."""
    if not location.endswith(".py"):
        _make_importable(Path.cwd())
        return importlib.import_module(location)
    file = Path(location).resolve()
    root = _package_root(file)
    _make_importable(file.parent)
    _make_importable(root)
    importlib.invalidate_caches()
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if "." not in file.stem and name not in _the_programs and _file_of(name) == file:
        return importlib.import_module(name)
    if root == file.parent:
        return _import_under_a_free_name(file)
    folder, *inside = file.relative_to(root).with_suffix("").parts
    package = _import_under_a_free_name(root / folder / "__init__.py")
    return importlib.import_module(".".join([package.__name__, *inside]).removesuffix(".__init__"))


@cache
def _import_under_a_free_name(file: Path) -> ModuleType:
    """Imports a file or a package whose own name is taken, or has a dot. A package need not have its __init__.py."""
    spec = importlib.util.spec_from_file_location(f"user_{derive_seed(str(file))}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if file.is_file():
        spec.loader.exec_module(module)
    return module


def _package_root(file: Path) -> Path:
    """The folder to import the file from: above its package if it has relative imports, and else its own.

    A file that needs no package does not run its package's __init__.py, which may import a whole trainer.
    """
    levels = [node.level for node in ast.walk(ast.parse(file.read_bytes(), file)) if isinstance(node, ast.ImportFrom)]
    if not any(levels):
        return file.parent
    root = file.parents[max(levels)]
    while (root / "__init__.py").is_file():
        root = root.parent
    return root


def snapshot(target: str, instance: Any) -> bytes:
    """The object's attributes, but for those that cannot be pickled, such as an open connection."""
    attributes = {}
    for name, value in getattr(instance, "__dict__", {}).items():
        with contextlib.suppress(Exception):
            attributes[name] = pickle.dumps(value)
    return pickle.dumps((target, attributes))


def from_snapshot(stored: bytes) -> Any:
    """An object of the same class, with those attributes. Its __init__ does not run."""
    target, attributes = pickle.loads(stored)
    instance = object.__new__(load_function(target))  # type: ignore[arg-type]
    vars(instance).update({name: pickle.loads(value) for name, value in attributes.items()})
    return instance
