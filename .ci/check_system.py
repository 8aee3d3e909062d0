"""Stop before an install that would fail for want of a wheel. Any Python 3 from 3.6 on can run this."""

import platform
import sys

# Box2D has no wheel for Python 3.14 or for Linux on ARM, ale-py none for Intel Macs, and OpenCV none for macOS 14.
PYTHONS = ("3.11", "3.12", "3.13")
SYSTEMS = "Linux on x86-64 with glibc 2.28 or later, and macOS 15 or later on Apple silicon"


def numbers(version):
    return [int(part) for part in version.split(".") if part.isdigit()]


def check_system():
    system, machine = platform.system(), platform.machine()
    if system == "Darwin":
        release = platform.mac_ver()[0]
        found = f"macOS {release} on {machine}"
        installs = machine == "arm64" and numbers(release) >= [15]
    elif system == "Linux":
        library, release = platform.libc_ver()
        found = f"Linux on {machine} " + (f"with glibc {release}" if library == "glibc" else "without glibc")
        installs = machine == "x86_64" and library == "glibc" and numbers(release) >= [2, 28]
    else:
        found = system
        installs = False
    if not installs:
        sys.exit(f"error: this is {found}, but the dependencies have wheels only for {SYSTEMS}: use one of those")


def check_python():
    name = platform.python_implementation()
    version = ".".join(platform.python_version_tuple()[:2])
    if name != "CPython" or version not in PYTHONS:
        sys.exit(
            f"error: this is {name} {version}, but the dependencies have wheels only for CPython {PYTHONS[0]} to "
            f"{PYTHONS[-1]}: install one and name it, as in `make PYTHON=python{PYTHONS[-1]}`"
        )


check_system()
check_python()
