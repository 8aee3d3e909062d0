"""How a stored file is replaced, locked and opened, so that a crash, a second writer or a stranger's file loses nothing."""

import contextlib
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock

from envs.names import Refusal

MAX_BYTES = 4 * 2**30  # for a rollout, an agent, or one view's frames


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to. Whatever happens, `path` then holds either its old content or all of the new."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix.lower()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise Refusal(f"cannot write {path} ({error.strerror}): free some space or choose another path") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_file(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def append_line(path: Path, line: str) -> None:
    """Add the whole line, or nothing."""
    content = line.encode(errors="backslashreplace")
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        with contextlib.suppress(OSError):
            if file.write(content) == len(content):
                return
        file.truncate(size)
    raise Refusal(f"cannot write {path} (the disk is full): free some space and run the command again")


def remove_partials(folder: Path) -> None:
    """Delete what a killed `replacing` left in a folder that the caller has locked."""
    for partial in folder.glob("." + "[0-9a-f]" * 32 + ".partial*"):
        partial.unlink()


def lock(path: Path, timeout: float = -1) -> BaseFileLock:
    """The lock of a file, which holds across machines on a shared mount."""
    path = path.resolve()
    return FileLock(path.with_name(f".{path.name}.lock"), timeout=timeout)


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Check an agent, checkpoint or anchor file before it is opened, and turn any failure to read it into one line."""
    if path.is_dir():
        raise Refusal(f"{path} is a folder, where the {kind} file belongs: check the flags")
    if not path.is_file():
        raise Refusal(f"there is no {kind} file at {path}: check the path, or finish the command that writes it")
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {Path(member.filename).name: member.file_size for member in archive.infolist()}
        if kind == "anchor" and "data.pkl" in sizes:
            raise Refusal(f"{path} looks like an agent file, where an anchor file belongs: check the flags")
        if kind == "agent" and "meta.npy" in sizes:
            raise Refusal(f"{path} looks like an anchor file, where an agent file belongs: check the flags")
        in_memory = max(sizes.values()) if kind == "anchor" else sum(sizes.values())  # views are read one at a time
        if in_memory > MAX_BYTES:
            raise Refusal(f"{path} unpacks to over {MAX_BYTES >> 30} GiB, the limit: use a smaller {kind} file")
        yield
    except Refusal:
        raise
    except Exception as error:
        cause = "damaged, from another program, or holds pickled code, which is never run"
        raise Refusal(f"{path} is not a readable {kind} file (it is {cause}): make it again") from error


def portable(path: str | os.PathLike[str]) -> str:
    """A path as files record it: with no home directory's name, and never a formula to a spreadsheet."""
    path = Path(path)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    elif path.is_relative_to(Path.home()):
        path = "~" / path.relative_to(Path.home())
    return f"./{path}" if str(path)[0] in "=+-@\t\r" else str(path)
