"""Hashes that tell whether a stored result was made by the same data and the same code."""

import ast
import hashlib
import json
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

MARKED_LINE = "\n# ==== Plumbing"


def fingerprint(*values: Any) -> str:
    """A short hash of plain data. It starts with a letter, so that no spreadsheet takes it for a number."""
    return "h" + hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def syntax(source: str, tables: Collection[str] = ()) -> Any:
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


def script_code(path: str | Path) -> str:
    """The hash of a script above its marked line, and of the modules beside it that it imports."""
    source = Path(path).read_text(encoding="utf-8-sig").partition(MARKED_LINE)[0]
    imported = re.findall(r"^\s*(?:from|import) ([\w.]+)", source, re.MULTILINE)
    beside = [Path(path).parent / f"{name.replace('.', '/')}.py" for name in sorted(set(imported))]
    own = [module for module in beside if module.is_file() and "envs" not in module.parts[-3:]]
    return fingerprint(syntax(source), [module_code(module) for module in own])


@cache
def module_code(path: Path, tables: tuple[str, ...] = ()) -> str:
    """The hash of a module. A table's rows are hashed by those who use them, so a new row changes no other's hash."""
    return fingerprint(syntax(path.read_text(encoding="utf-8-sig"), tables))
