"""How much of a command's CPU time more cores could not share. serial.c takes the readings."""

import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.program import Command, output_of


@dataclass(frozen=True)
class Split:
    """CPU seconds by where they were spent, and the wall-clock seconds outside regions."""

    outside: float  # Of any OpenMP region.
    single: float  # In regions with one work item.
    few: float  # In dynamic loops with under 64.
    many: float
    wall: float

    @property
    def parallel(self) -> float:
        return self.few + self.many

    def cells(self) -> dict[str, str]:
        total = self.outside + self.single + self.parallel
        return {
            "CPU time": f"{total:.2f} s",
            "Outside regions": f"{self.outside:.3f} s",
            "In regions of one item": f"{self.single:.3f} s",
            "Serial share": f"{(self.outside + self.single) / total:.2%}",
            "In loops of 2 to 63 items": f"{self.few / total:.1%}",
            "Wall clock outside regions": f"{self.wall:.2f} s",
        }


def split_of(command: Command) -> Split:
    with TemporaryDirectory() as folder:
        shim, log = Path(folder, "serial.so"), Path(folder, "log.json")
        flags = ["-O2", "-shared", "-fPIC", "-D_GNU_SOURCE"]
        output_of(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", shim, "-ldl"])
        settings = [f"LD_PRELOAD={shim}", f"SERIAL_LOG={log}", "OMP_WAIT_POLICY=passive"]
        output_of(["env", *settings, *command])
        return Split(**json.loads(log.read_text()))
