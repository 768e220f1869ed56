"""The user's own Python functions, named as file.py:name or module:name.

One runs only if the user's config or flags name it. A run folder names one too, but anyone may
have written that. So a file in the user's cache says which functions their own runs were given.
"""

import hashlib
import importlib
import importlib.util
import marshal
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from finetune.errors import MissingFile, UserError, brief, warning_on_failure
from finetune.io.files import cache_root, expand_path, file_digest, write_text

_IN_THIS_PROCESS = "<python>"
_callables: dict[str, Callable[..., Any]] = {}  # those given to finetune.api, by name


def name_of(function: Callable[..., Any]) -> str:
    """Returns a name for a config, under which this process finds the function again."""
    symbol = getattr(function, "__name__", type(function).__name__)
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = getattr(module, "__file__", None)
    if module and file and module.__name__ != "__main__" and vars(module).get(symbol) is function:
        name = f"{module.__name__}:{symbol}"
        if "." not in module.__name__:  # another process may not have its folder on the path
            name = f"{file}:{symbol}"
    else:
        name = f"{_IN_THIS_PROCESS}:{symbol}-{_digest_of_callable(function)[:12]}"
    _callables[name] = function
    return name


def is_function(name: str) -> bool:
    """Returns whether `name` is a user's function, for a key that also takes built-in names."""
    return ":" in name


def short_name(name: str) -> str:
    """Returns the function's bare name, without its file or module."""
    return name.rpartition(":")[2].partition("-")[0].strip("<>")


def _digest_of_callable(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    if code is None:
        return hashlib.sha256(repr(function).encode()).hexdigest()
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    values = repr((held, function.__defaults__)).encode()
    return hashlib.sha256(marshal.dumps(code, 2) + values).hexdigest()


def _split_name(name: str, key: str) -> tuple[str, str]:
    """Returns the file or the module, and the name within it."""
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise UserError(f"{key} should be file.py:name or module:name, not {brief(name, 80)}.")
    if place.endswith(".py"):
        place = expand_path(place, key)
    return place, attribute


def from_folder(name: str, folder: str | Path, key: str) -> str:
    """Returns the name with an absolute path, where a relative one starts from `folder`."""
    place, attribute = _split_name(name, key)
    if place.endswith(".py"):
        place = os.path.abspath(Path(folder, place))
    return f"{place}:{attribute}"


def _run_file(path: str) -> ModuleType:
    """Runs a file as a module that can be found by name, as multiprocessing needs."""
    name = f"_shardtune_file_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))  # and leaves no bytecode
    return module


def load_function(
    name: str, key: str, files: dict[str, ModuleType] | None = None
) -> Callable[..., Any]:
    """Runs the function's file or module, and returns the function. Errors name `key`.

    `files` keeps the files that have run, so that the functions of one share its variables.
    """
    if name in _callables:
        return _callables[name]
    place, attribute = _split_name(name, key)
    if place == _IN_THIS_PROCESS:
        raise UserError(
            f"{key} is a function that only its own Python process has. Define it at the top of "
            f"a file, and set {key} to file.py:name."
        )
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise MissingFile(f"{key}: {place} does not exist. Relative paths start from {Path.cwd()}.")
    # Its neighbours come last on the path, so that they can't shadow an installed package.
    folder = os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    files = {} if files is None else files
    path = os.path.abspath(place)
    try:
        if is_file and path not in files:
            files[path] = _run_file(path)
        names = vars(files[path] if is_file else importlib.import_module(place))
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{key}: {place} fails to load ({type(error).__name__}: {brief(error)}). Fix it."
        ) from error
    if not callable(names.get(attribute)):
        raise UserError(f"{key}: {place} has no function {brief(attribute, 60)}. Check the name.")
    return names[attribute]


def function_digest(name: str, key: str) -> str:
    """Returns the digest of the function's file, or "" if it has none."""
    place, _ = _split_name(name, key)
    if place == _IN_THIS_PROCESS:  # its name holds a digest already
        return ""
    if not place.endswith(".py"):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            spec = importlib.util.find_spec(place)
        except (ImportError, ValueError):
            return ""
        place = spec.origin if spec and spec.origin else ""
    return file_digest(Path(place)) if os.path.isfile(place) else ""


def _trust_file(run_dir: Path, name: str) -> Path:
    about = repr((str(run_dir.resolve()), name)).encode()
    return cache_root() / "functions" / hashlib.sha256(about).hexdigest()


def remember(run_dir: Path, name: str, key: str) -> None:
    """Records that the user's config named this function for the run in `run_dir`."""
    name = from_folder(name, Path.cwd(), key)
    with warning_on_failure(f"Later commands will need --{key} again."):
        write_text(_trust_file(run_dir, name), function_digest(name, key))


def require_trusted(run_dir: Path, name: str, key: str) -> None:
    """Refuses a function that a run folder names, unless the user gave it to that run as it is."""
    trusted = _trust_file(run_dir, name)
    flag = f"--{key} {shlex.quote(name)}"
    if not trusted.exists():
        raise UserError(
            f"{run_dir} was trained with the function {name}, and a run folder alone never "
            f"makes code run. If you trust that function, add: {flag}"
        )
    if trusted.read_text() != function_digest(name, key):
        raise UserError(
            f"{key}: the file of {name} has been edited or removed since {run_dir} was trained "
            f"with it. Undo that, or use it as it is now with: {flag}"
        )
