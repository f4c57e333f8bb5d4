"""Time and peak memory of a command, and the limits that the storage sets."""

import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.program import Command, output_of

CHUNK = 4 << 20


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    stdout: str

    def followed_by(self, later: "Measurement") -> "Measurement":
        return Measurement(
            self.seconds + later.seconds,
            self.cpu_seconds + later.cpu_seconds,
            max(self.peak_mib, later.peak_mib),
            later.stdout,
        )


def measure(command: Command) -> Measurement:
    """Runs the command and waits until all that it wrote is on disk."""
    with tempfile.NamedTemporaryFile("r") as usage:
        os.sync()
        start = time.perf_counter()
        # A direct child would inherit this large process's peak RSS; GNU time's child does not.
        stdout = output_of(["/usr/bin/time", "-f", "%U %S %M", "-o", usage.name, *command])
        os.sync()
        seconds = time.perf_counter() - start
        user, system, peak_kib = map(float, usage.read().split())
    return Measurement(seconds, user + system, peak_kib / 1024, stdout)


def time_dd(file: Path, size: int, direct: bool) -> float:
    command = ["dd", "if=/dev/zero", f"of={file}", f"bs={CHUNK}", f"count={size}"]
    command += ["iflag=count_bytes", "conv=fsync"]
    return measure([*command, "oflag=direct"] if direct else command).seconds


def read_all(folder: Path) -> float:
    """Reads every file, which leaves it in the page cache. Returns the seconds taken."""
    buffer = bytearray(CHUNK)
    start = time.perf_counter()
    for path in sorted(folder.iterdir()):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def evict(folder: Path) -> None:
    """Drops every file from the page cache."""
    os.sync()  # Dirty pages would stay.
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
