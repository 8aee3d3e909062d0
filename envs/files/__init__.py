"""How stored files are replaced, locked and opened, so that a crash or a second writer loses nothing."""

import contextlib
import csv
import io
import os
import shlex
import tempfile
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from envs.files.fingerprints import fingerprint
from envs.names import Refusal, command

MAX_FILE_BYTES = 8 * 2**30  # for an agent, or the frames of one view


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to. Whatever happens, `path` then holds either its old content or all of the new."""
    partial = path.with_name(f".{fingerprint(path.name)}.{uuid.uuid4().hex}.partial{path.suffix.lower()}")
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


def csv_line(values: Iterable[Any], delimiter: str = ",") -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter, lineterminator="\n").writerow(values)
    return line.getvalue()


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


def remove_partials(path: Path) -> None:
    """Delete what a killed `replacing` of this path left. Only the holder of its lock may."""
    for partial in path.parent.glob(f".{fingerprint(path.name)}.*.partial*"):
        partial.unlink()


@contextlib.contextmanager
def lock(path: Path, busy: str | None = None) -> Iterator[None]:
    """Hold a file's lock, across machines too. Wait for it, or else refuse at once with the words in `busy`."""
    path = path.resolve()
    held = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        held.acquire(blocking=busy is None)
    except filelock.Timeout:
        raise Refusal(busy) from None
    except OSError as error:
        raise Refusal(f"cannot write in {path.parent} ({error.strerror}): choose another path") from None
    try:
        yield
    finally:
        held.release()


def shared_file() -> BinaryIO:
    """A file with no name, which goes when its last user does. It needs no room in /dev/shm, which is often small."""
    if hasattr(os, "memfd_create"):  # not on macOS, nor in a Python that was built for an old glibc
        return open(os.memfd_create("envs"), "r+b")
    return tempfile.TemporaryFile()


def agent_path(name: str | os.PathLike[str]) -> Path:
    """The file that a name stands for. Where there is no such folder here, pretrained/NAME is one of the project's."""
    path = Path(name).expanduser()
    if not path.exists() and path.parts[:1] == ("pretrained",):
        package = Path(__file__).parent.parent
        shipped = (root / path for root in (package, package.parent))  # as installed, and as in a checkout
        path = next(filter(Path.exists, shipped), path)
    return path / "agent.pt" if path.is_dir() else path


def foreign_model(path: Path) -> Refusal:
    fix = f"{command('tools/import_agent.py')} {shlex.quote(str(path))} --env-id GAME --out DIR"
    return Refusal(f"{path} is another program's model. Run: {fix}")


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Check an agent, checkpoint or anchor file before it is opened, and turn any failure to read it into one line."""
    if path.is_dir():
        raise Refusal(f"{path} is a folder, where the {kind} file belongs: check the flags")
    if not path.is_file() and kind == "agent" and path.with_name("model.safetensors").exists():
        raise foreign_model(path.parent)
    if not path.is_file():
        raise Refusal(f"there is no {kind} file at {path}: check the path, or finish the command that writes it")
    try:
        with path.open("rb") as file:
            if kind == "agent" and file.read(2) == b"\x80\x02":  # as torch saved before 1.6
                raise foreign_model(path)
        with zipfile.ZipFile(path) as archive:
            sizes = {Path(member.filename).name: member.file_size for member in archive.infolist()}
        if kind == "anchor" and "data.pkl" in sizes:
            raise Refusal(f"{path} looks like an agent file, where an anchor file belongs: check the flags")
        if kind == "agent" and "meta.npy" in sizes:
            raise Refusal(f"{path} looks like an anchor file, where an agent file belongs: check the flags")
        if kind == "agent" and "policy.pth" in sizes:  # Stable-Baselines3
            raise foreign_model(path)
        in_memory = max(sizes.values()) if kind == "anchor" else sum(sizes.values())  # views are read one at a time
        if in_memory > MAX_FILE_BYTES:
            raise Refusal(f"{path} unpacks to over {MAX_FILE_BYTES >> 30} GiB, the limit: use a smaller {kind} file")
        yield
    except Refusal:
        raise
    except Exception as error:
        cause = "damaged, from another program, or holds pickled code, which is never run"
        raise Refusal(f"{path} is not a readable {kind} file (it is {cause}): make it again") from error


def format_needed(setup: dict[str, Any]) -> int:
    """The oldest format that can hold a stored setup. A reader of the first knows of no state, and of one camera."""
    return 2 if setup.get("state") or setup.get("camera") else 1


def portable(value: Any) -> Any:
    """A flag's value as files record it: a path loses the names of the current folder and the home directory."""
    if isinstance(value, list):
        return [portable(item) for item in value]
    if not isinstance(value, str):
        return value
    if not os.path.isabs(value):
        return value.removesuffix("/")  # which the shell adds to a folder's name
    if Path(value).is_relative_to(Path.cwd()):
        return str(Path(value).relative_to(Path.cwd()))
    if Path(value).is_relative_to(Path.home()):
        return str("~" / Path(value).relative_to(Path.home()))
    return value


def to_hint(visual: str, folder: Path) -> str:
    """A visual as a file in that folder names it: a picture by its way from there, and any other as it is."""
    if not os.path.isabs(visual):
        return visual
    folder = folder.resolve()
    home = Path.home().resolve()
    if Path(visual).is_relative_to(home) and not folder.is_relative_to(home):
        return f"~/{Path(visual).relative_to(home)}"
    way = os.path.relpath(visual, folder)
    return way if way.startswith("../") else f"./{way}"


def from_hint(hint: str, folder: Path) -> str:
    if not hint.startswith(("./", "../", "~/")):
        return hint
    return os.path.normpath(folder.resolve() / os.path.expanduser(hint))
