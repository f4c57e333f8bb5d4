"""msModelSlim's folders. They are made once, and kept in its environment's folder."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from benchmarks.program import output_of
from models import CALIBRATION, DTYPES

SCRIPT = Path(__file__).with_name("run_modelslim.py")


class Reference(NamedTuple):
    writer: str
    scheme: str
    dtype: str = "bf16"
    model: str = "qwen2"

    def __str__(self):
        return "-".join(self)


REFERENCES = [
    *(
        Reference(writer, scheme, dtype)
        for writer in ("new", "classic", "legacy")
        for scheme in ("w8a8", "w8a8-static", "w8a16")
        for dtype in DTYPES
    ),
    Reference("new", "mixed"),
    Reference("new", "w8a8", model="qwen2-tied"),
    Reference("new", "w8a8", model="qwen3-moe"),
    Reference("new", "mixed", model="qwen3-moe"),
]


def fingerprint(files):
    digest = hashlib.sha256(repr((REFERENCES, CALIBRATION.tolist())).encode())
    for path in files:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def make_references(source_of):
    """The folder that holds them all, each under its own name."""
    venv = Path(os.environ["MODELSLIM_VENV"])
    home = venv / "references"
    sources = {reference: source_of(reference.model, reference.dtype) for reference in REFERENCES}
    inputs = [path for source in sources.values() for path in sorted(source.iterdir())]
    stamp = home / fingerprint([SCRIPT, venv / "installed.txt", *inputs])
    if not stamp.exists():
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        jobs = [
            reference._asdict() | {"source": str(source), "output": str(home / str(reference))}
            for reference, source in sources.items()
        ]
        output_of([venv / "bin/python", SCRIPT, json.dumps(jobs), json.dumps(CALIBRATION.tolist())])
        stamp.touch()
    return home
