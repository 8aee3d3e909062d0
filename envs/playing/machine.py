"""The cores and the memory that the machine gives to this process."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def cgroup_limits(first: list[str], second: list[str], root: Path = Path("/")) -> Iterator[list[int]]:
    """The numbers in these files of cgroups 1, or of cgroups 2, wherever this process's or their parents set any."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, group = line.split(":", 2)
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            with contextlib.suppress(OSError):  # most levels have no such file
                words = " ".join((folder / name).read_text() for name in (first if controllers else second)).split()
                if words[0].isdigit():
                    yield list(map(int, words))


def cpu_quotas(root: Path = Path("/")) -> list[float]:
    """The cores' worth of time that `docker --cpus` and the like allow."""
    limits = cgroup_limits(["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"], root)
    return [quota / period for quota, period in limits]


def usable_cores() -> int:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, cpu_quotas())])


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes: the machine's, or less under Slurm or in a container."""
    limits = [limit for [limit] in cgroup_limits(["memory.limit_in_bytes"], ["memory.max"], root)]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])
