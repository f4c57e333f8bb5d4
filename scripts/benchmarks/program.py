"""Running requant and other programs."""

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Command = Sequence[str | Path]

REQUANT = Path(os.environ.get("REQUANT") or Path(__file__).parents[2] / "build" / "requant")


def output_of(command: Command) -> str:
    """The command's stdout. Its stderr is shown only if it fails."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        line = shlex.join(map(str, command))
        raise RuntimeError(f"`{line}` exited with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def requant(*arguments: str | Path) -> dict[str, Any]:
    """Runs a requant command and returns its JSON result."""
    result: dict[str, Any] = json.loads(output_of([REQUANT, *arguments, "--json"]))
    return result
