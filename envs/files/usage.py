"""Which of the user's own files this process has really loaded or opened, and on whose behalf."""

import contextlib
import importlib.util
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

PACKAGE = f"{Path(__file__).parent.parent}/"
SYSTEM = ("/dev/", "/etc/", "/proc/", "/sys/", "/usr/lib/", "/usr/share/", os.path.expanduser("~/.cache/"))
LIBRARIES = (f"{sysconfig.get_path('stdlib')}/", f"{sysconfig.get_path('scripts')}/", *SYSTEM)


def is_users(path: str) -> bool:
    """Whether a file is not Python's, an installed package's, the system's or this package's."""
    is_installed = "/site-packages/" in path or "/dist-packages/" in path
    return os.path.isabs(path) and not is_installed and not path.startswith((PACKAGE, *LIBRARIES))


# ---- Opened files ----


class Use(NamedTuple):
    path: str
    by: str  # the nearest file on the stack that is the user's or this package's
    line: int
    writes: bool


USES: dict[Use, None] = {}  # in order


def note(event: str, arguments: tuple[Any, ...]) -> None:
    """Python calls this before it opens any file or runs any module."""
    if event == "exec":
        path, writes = getattr(arguments[0], "co_filename", ""), False
    elif event == "open" and not isinstance(arguments[0], int):
        path, writes = os.fsdecode(arguments[0]), arguments[2] & (os.O_WRONLY | os.O_RDWR)
        with contextlib.suppress(OSError):  # the current folder may be gone, and an error here would fail the opening
            path = os.path.abspath(path)
    else:
        return
    if not is_users(path) or path.endswith(".pyc"):
        return
    frame: FrameType | None = sys._getframe(1)
    while frame:
        caller = frame.f_code
        if is_users(caller.co_filename) or caller.co_filename.startswith(PACKAGE):
            USES[Use(path, caller.co_filename, frame.f_lineno, bool(writes))] = None
            return
        if caller.co_name == "<module>" or caller.co_filename == linecache.__file__:
            return  # a library reads its own settings, or the lines of a traceback
        frame = frame.f_back


sys.addaudithook(note)


def inputs(uses: list[Use]) -> set[Path]:
    """The files that were only read. A log or a cache is no input, even if it is read too."""
    paths = {use.path for use in uses} - {use.path for use in uses if use.writes}
    return {Path(path) for path in paths if os.path.isfile(path)}


# ---- Loaded modules ----


class Source(NamedTuple):
    path: str
    text: bytes


FIRST_SEEN: WeakKeyDictionary[ModuleType, tuple[ModuleSpec | None, Source]] = WeakKeyDictionary()


def loaded_modules() -> Iterator[tuple[str, ModuleType, str]]:
    """Each module that has a file, with its name and that file."""
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(path, str) and not name.startswith("__"):
            yield name, module, path


def loaded_sources() -> dict[str, Source]:
    """The user's modules as they were when first seen, so that an edit during a run does not reach its workers."""
    sources = {}
    for name, module, path in loaded_modules():
        if not (path.endswith(".py") and is_users(path)):
            continue
        is_new = module not in FIRST_SEEN or FIRST_SEEN[module][0] is not module.__spec__  # a reload makes a new spec
        if is_new and os.path.isfile(path):
            FIRST_SEEN[module] = module.__spec__, Source(path, Path(path).read_bytes())
        if module in FIRST_SEEN:
            sources[name] = FIRST_SEEN[module][1]
    return sources


class SourceLoader(SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.path)
        self.source = source

    def get_code(self, name: str) -> Any:
        FIRST_SEEN[sys.modules[name]] = sys.modules[name].__spec__, self.source
        return self.source_to_code(self.source.text, self.path)


class SourceFinder(NamedTuple):
    sources: dict[str, Source]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        source = self.sources[name]
        return importlib.util.spec_from_file_location(name, source.path, loader=SourceLoader(name, source))


def import_from(sources: dict[str, Source]) -> None:
    """From now on, import these modules from another process's `loaded_sources()`."""
    sys.meta_path.insert(0, SourceFinder(sources))
