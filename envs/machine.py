"""Memory that worker processes can map too."""

import os
import sys
import tempfile
from typing import BinaryIO


def shared_file() -> BinaryIO:
    """A file with no name, which goes when its last user does. On Linux it needs no room on a disk or in /dev/shm."""
    if sys.platform == "linux":
        return open(os.memfd_create("envs"), "r+b")
    return tempfile.TemporaryFile()
