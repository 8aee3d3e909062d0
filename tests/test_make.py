"""`make setup` on other people's machines, played by a Python that answers as theirs would."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

PRETEND = """#!{python}
import platform, runpy, sys
platform.system = lambda: {system!r}
platform.machine = lambda: {machine!r}
platform.libc_ver = lambda: ("glibc" if {release!r} else "", {release!r})
platform.mac_ver = lambda: ({release!r}, None, None)
platform.python_version_tuple = lambda: {version!r}.split(".")
if sys.argv[1] == "-m":
    sys.exit("would install")
runpy.run_path(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("system", "machine", "release", "version", "message"),
    [
        ("Linux", "x86_64", "2.28", "3.11.0", "would install"),
        ("Darwin", "arm64", "15.0", "3.13.2", "would install"),
        ("Darwin", "arm64", "26.1", "3.12.9", "would install"),
        ("Linux", "x86_64", "2.39", "3.14.0", "error: this is CPython 3.14"),
        ("Linux", "x86_64", "2.35", "3.10.12", "error: this is CPython 3.10"),
        ("Linux", "x86_64", "2.17", "3.12.0", "error: this is Linux on x86_64 with glibc 2.17"),
        ("Linux", "x86_64", "", "3.12.0", "error: this is Linux on x86_64 without glibc"),
        ("Linux", "aarch64", "2.39", "3.12.0", "error: this is Linux on aarch64"),
        ("Darwin", "x86_64", "15.1", "3.12.0", "error: this is macOS 15.1 on x86_64"),
        ("Darwin", "arm64", "14.7", "3.12.0", "error: this is macOS 14.7 on arm64"),
        ("Windows", "AMD64", "", "3.12.0", "error: this is Windows"),
    ],
)
def test_make_installs_only_where_there_are_wheels(system, machine, release, version, message, monkeypatch):
    monkeypatch.delenv("MAKEFLAGS", raising=False)  # of a make that runs these tests
    Path(".ci").mkdir()
    for name in ("Makefile", "requirements.txt", ".ci/check_system.py"):
        shutil.copy(ROOT / name, name)
    answers = {"system": system, "machine": machine, "release": release, "version": version}
    Path("python").write_text(PRETEND.format(python=sys.executable, **answers))
    Path("python").chmod(0o755)
    done = subprocess.run(["make", "setup", "PYTHON=./python"], capture_output=True, text=True)
    assert done.stderr.startswith(message)
    assert ("would install" in done.stderr) == (message == "would install")
