"""The user's own Python functions, named as file.py:name or module:name.

One runs only if the user's config or flags name it. A run folder names one too, but anyone may
have written that. So a file in the user's cache says which functions their own runs were given.
"""

import hashlib
import importlib
import importlib.util
import marshal
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from finetune.errors import MissingFile, UserError, brief, warning_on_failure
from finetune.io.files import cache_root, expand_path, file_digest, write_text

_IN_THIS_PROCESS = "<python>"
_ADDRESS = re.compile(rb" at 0x[0-9a-f]+")
_callables: dict[str, Callable[..., Any]] = {}  # those given to finetune.api, by name


def name_of(function: Callable[..., Any]) -> str:
    """Returns a name for a config, under which this process finds the function again."""
    named = function.func if isinstance(function, partial) else function
    symbol = getattr(named, "__name__", type(named).__name__)
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = getattr(module, "__file__", None)
    if module and file and module.__name__ != "__main__" and vars(module).get(symbol) is function:
        name = f"{module.__name__}:{symbol}"
        if "." not in module.__name__:  # another process may not have its folder on the path
            name = f"{file}:{symbol}"
    else:
        digest = hashlib.sha256(_description(function)).hexdigest()
        name = f"{_IN_THIS_PROCESS}:{symbol}-{digest[:12]}"
    _callables[name] = function
    return name


def is_function(name: str) -> bool:
    """Returns whether `name` is a user's function, for a key that also takes built-in names."""
    return ":" in name


def is_of_this_process(name: str) -> bool:
    """Returns whether no other process can load the function."""
    return name.startswith(f"{_IN_THIS_PROCESS}:")


def short_name(name: str) -> str:
    """Returns the function's bare name, without its file or module."""
    return name.rpartition(":")[2].partition("-")[0].strip("<>")


def _description(function: Callable[..., Any]) -> bytes:
    """Returns a callable's code, and the values that it was made with."""
    if isinstance(function, partial):
        return _description(function.func) + repr((function.args, function.keywords)).encode()
    code = getattr(function, "__code__", None)
    if code is None:
        return repr(function).encode()
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    if owner := getattr(function, "__self__", None):
        held.append(owner)
    if function.__kwdefaults__:
        held.append(function.__kwdefaults__)
    return marshal.dumps(code, 2) + repr((held, function.__defaults__)).encode()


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
    """Runs a file as a module that can be found by name, as multiprocessing needs.

    It takes the name that `import` knows it by, if that is free, so that its neighbours and a
    spawned process find it too.
    """
    name = f"_shardtune_file_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    stem = Path(path).stem
    if earlier := sys.modules.get(stem):
        is_ours = getattr(earlier, "__spec__", True) is None and earlier.__name__ != "__main__"
        name = stem if is_ours and getattr(earlier, "__file__", None) == path else name
    elif stem.isidentifier():
        importlib.invalidate_caches()
        spec = importlib.util.find_spec(stem)
        name = stem if spec and spec.origin == path else name
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))  # leaving no bytecode
    except BaseException:
        del sys.modules[name]
        raise
    return module


def load_function(
    name: str, key: str, files: dict[str, ModuleType] | None = None
) -> Callable[..., Any]:
    """Runs the function's file or module, and returns the function. Errors name `key`.

    `files` keeps the files that have run, so that the functions of one share its variables.
    """
    function = _load(name, key, {} if files is None else files)
    if not callable(function):
        place, attribute = _split_name(name, key)
        raise UserError(f"{key}: {place} has no function {brief(attribute, 60)}. Check the name.")
    return function


def load_functions(
    name: str, key: str, files: dict[str, ModuleType]
) -> dict[str | None, Callable[..., Any]]:
    """Returns the functions of a dict that `name` stands for, or else its one function at None."""
    found = _load(name, key, files)
    if isinstance(found, Mapping) and found and all(map(callable, found.values())):
        return {str(each): function for each, function in found.items()}
    return {None: load_function(name, key, files)}


def _load(name: str, key: str, files: dict[str, ModuleType]) -> Any:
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
    path = os.path.abspath(place)
    try:
        if is_file and path not in files:
            imported = set(sys.modules)
            files[path] = _run_file(path)
            for module in (sys.modules[new] for new in sys.modules.keys() - imported):
                with suppress(KeyError, TypeError):  # a neighbour that it imports has run too
                    files.setdefault(vars(module)["__file__"], module)
        # A module may import its names only when they are asked for, as trl.rewards does.
        return getattr(files[path] if is_file else importlib.import_module(place), attribute, None)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{key}: {place} fails to load ({type(error).__name__}: {brief(error)}). Fix it."
        ) from error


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


def code_digest(name: str, key: str) -> str:
    """Returns a digest that changes with the function's code, and not with its place or process."""
    if name.startswith(_IN_THIS_PROCESS) and name in _callables:
        return hashlib.sha256(_ADDRESS.sub(b"", _description(_callables[name]))).hexdigest()
    return function_digest(name, key)


def _trust_file(run_dir: Path, name: str) -> Path:
    about = repr((str(run_dir.resolve()), name)).encode()
    return cache_root() / "functions" / hashlib.sha256(about).hexdigest()


def remember(run_dir: Path, name: str, key: str) -> None:
    """Records that the user's config named this function for the run in `run_dir`."""
    name = from_folder(name, Path.cwd(), key)
    with warning_on_failure(f"Later commands will need --{key} again."):
        write_text(_trust_file(run_dir, name), function_digest(name, key))


def require_trusted(run_dir: Path, name: str, key: str, listed: Sequence[str] = ()) -> None:
    """Refuses a function that a run folder names, unless the user gave it to that run as it is.

    `listed` is all that the key holds, if it is a list, since a flag replaces the whole of it.
    """
    trusted = _trust_file(run_dir, name)
    flag = f"--{key} {shlex.quote(','.join(listed) or name)}"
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
