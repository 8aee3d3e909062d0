"""Which Gymnasium env an id names, and where its code is. Only `import_named` imports a module that an id names."""

import importlib
import inspect
import io
import os
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from envs.files.fingerprints import file_hash, imported_files
from envs.gym_pictures import explain_missing_gl
from envs.names import Refusal


def split_id(env_id: str) -> tuple[str, str]:
    """The module, which may be empty, and the id. `games/catch.py:Catch-v0` names the module `games.catch`."""
    path, _, name = env_id.strip().rpartition(":")
    module = path.strip().removeprefix("./").removesuffix(".py").replace("/", ".")
    if not re.fullmatch(r"(\w[\w-]*(\.\w[\w-]*)*)?", module) or not re.fullmatch(r"\w[\w./-]{0,200}", name.strip()):
        fix = "use Id or module:Id, for a module that is installed or under the current folder"
        raise Refusal(f"cannot read the env id {env_id[:200]!r}: {fix}")
    return module, name.strip()


def registered_id(name: str) -> str | None:
    """The id as Gymnasium spells it. Case does not matter, and with no version the newest is meant."""
    if name in gym.registry:
        return name
    matches = [
        spec
        for spec in gym.registry.values()
        if name.lower() in (spec.id.lower(), spec.id.lower().removesuffix(f"-v{spec.version}"))
    ]
    return max(matches, key=lambda spec: spec.version or 0).id if matches else None


def unknown_env(name: str, fix: str) -> Refusal:
    known = {env_id.lower(): env_id for env_id in gym.registry}
    near = [known[match] for match in get_close_matches(name.lower(), known)]
    hint = f" (the nearest: {', '.join(near)})" if near else ""
    return Refusal(f"unknown env {name!r}{hint}: {fix}")


def env_name(env_id: str) -> str:
    """The one spelling of an env: `Id`, or `module:Id`."""
    module, name = split_id(env_id)
    known = registered_id(name)
    if module:
        return f"{module}:{known or name}"
    if not known:
        raise unknown_env(name, "check the id, or name the module that registers it, as module:Id or with --script")
    return known


def import_named(env_id: str) -> None:
    """Import the module of `module:Id`. That runs its code, so never give it an id that came from a file."""
    if ":" not in env_id:
        return
    module, _ = split_id(env_id)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that nothing in the folder shadows a package that workers need
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        raise Refusal(f"there is no module {module!r}: install it, or run from the folder that holds it") from None
    except Exception as error:
        explain_missing_gl(module, error)
        raise


def find_spec(env_id: str) -> EnvSpec:
    module, name = split_id(env_name(env_id))
    if name in gym.registry:
        return gym.registry[name]
    if module in sys.modules:
        raise unknown_env(name, f"check the id against the gymnasium.register calls in {module}")
    fix = f"add --script {module}, or script={module!r} in Python"
    raise Refusal(f"{name} needs the module {module}, and opening a file runs no code: {fix}")


def find_creator(spec: EnvSpec) -> Callable[..., Any]:
    """The env's class, or the function that makes it."""
    try:
        return spec.entry_point if callable(spec.entry_point) else load_env_creator(str(spec.entry_point))
    except gym.error.DependencyNotInstalled as error:
        raise Refusal(f"{spec.id} cannot run here: {error}") from None
    except Exception as error:
        explain_missing_gl(spec.id, error)
        raise


def defining_modules(env_id: str) -> list[str]:
    """The names of the module in an id, and of those that define the env's class and its bases."""
    creator = find_creator(find_spec(env_id))
    definitions = creator.__mro__ if inspect.isclass(creator) else [getattr(creator, "func", creator)]
    names = [split_id(env_id)[0], *(one.__module__ for one in definitions if one not in gym.Env.__mro__)]
    return [name for name in dict.fromkeys(names) if name in sys.modules]


def declared_code(env_id: str) -> list[Any]:
    """What can be told of an env with no play: how it is registered, its modules, and what they import."""
    paths = {Path(getattr(sys.modules[name], "__file__", None) or "") for name in defining_modules(env_id)}
    paths = {path for path in paths if path.suffix == ".py" and path.is_file()}
    for path in list(paths):
        paths.update(imported_files(path))
    spec = find_spec(env_id)
    keywords = re.sub(r" at 0x\w+", "", repr(spec.kwargs))  # an address is new in each process
    return [sorted(map(file_hash, paths)), keywords, spec.max_episode_steps]


def registration(env_id: str) -> tuple[str, EnvSpec] | None:
    """What another process needs to know an env as this one does. A module goes only if the user had it imported."""
    module, name = split_id(env_id)
    if name not in gym.registry:
        return None
    return module if module in sys.modules else "", gym.registry[name]


def register(module: str, spec: EnvSpec) -> None:
    """Take on another process's `registration`."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # the user has had any greeting once
        if module:
            importlib.import_module(module)
        find_creator(spec)  # whose module may register the id too, and would warn if it came second
    gym.registry[spec.id] = spec
