"""Hashes that tell whether a stored result was made by the same data and the same code."""

import ast
import hashlib
import json
import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import decode_source
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from envs.files.usage import USES, inputs, is_users

MARKED_LINE = "\n# ==== Plumbing"


def fingerprint(*values: Any) -> str:
    """A short hash of plain data. It starts with a letter, so that no spreadsheet takes it for a number."""
    return "h" + hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()[:16]


@cache
def syntax(source: str | bytes, tables: tuple[str, ...] = ()) -> Any:
    """Source code as plain data, less its layout, its comments, its docstrings and the named tables."""

    def counts(node: Any) -> bool:
        match node:
            case ast.Expr(value=ast.Constant(value=str())):
                return False
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                return name not in tables
        return True

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(item) for item in node if counts(item)]
        if not isinstance(node, ast.AST):
            return repr(node)
        # Empty fields are left out, since each Python has a few more of them.
        fields = {name: plain(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, fields]

    return plain(ast.parse(source))


@cache
def import_statements(source: str) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]


def named_files(source: str, path: Path) -> Iterator[Path]:
    """The user's files that a module's import statements name, even those in a function that has yet to run."""
    search_path = [path.parent, *map(Path, map(os.path.abspath, sys.path))]
    for node in import_statements(source):
        if isinstance(node, ast.Import):
            names, roots = [alias.name for alias in node.names], search_path
        else:
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            roots = [path.parents[node.level - 1]] if node.level else search_path
        for stem in (stem for name in names for stem in accumulate(name.split("."), os.path.join)):
            files = [root / name for root in roots for name in (f"{stem}.py", f"{stem}/__init__.py")]
            yield from islice((file for file in files if is_users(str(file)) and file.is_file()), 1)


def imported_files(path: Path, source: str | None = None) -> set[Path]:
    """The user's files that a module imports, and those that they import in turn."""
    found = set(named_files(source or decode_source(path.read_bytes()), path))
    waiting = list(found)
    while waiting:
        file = waiting.pop()
        new = set(named_files(decode_source(file.read_bytes()), file)) - found
        found |= new
        waiting += new
    return found - {path}


@cache
def source_hash(source: str | bytes, tables: tuple[str, ...] = ()) -> str:
    """A table's rows are hashed by those who use them, so a new row changes no other's hash."""
    return fingerprint(syntax(source, tables))


def file_hash(path: Path) -> str:
    """Code by its syntax, and any other file by its bytes."""
    if path.suffix == ".py":
        return source_hash(path.read_bytes())
    return bytes_hash(path)


def bytes_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def script_code(path: str | Path, content: bytes | None = None) -> str:
    """The hash of a script above its marked line, and of the user's files that this part uses.

    `content` is the script as it was when it began to run.
    """
    path = Path(os.path.abspath(path))
    source = decode_source(content or path.read_bytes()).partition(MARKED_LINE)[0]
    imported = imported_files(path, source)
    users = set(map(str, imported))
    uses = []
    for use in list(USES):  # a module that is loaded by its name comes before what it opens
        if use.by in users or (use.by == str(path) and use.line <= source.count("\n") + 1):
            uses.append(use)
            users |= {use.path} - {str(path)}
    return fingerprint(syntax(source), sorted(map(file_hash, (imported | inputs(uses)) - {path})))
