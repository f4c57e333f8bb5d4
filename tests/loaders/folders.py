"""Reading, verifying and editing checkpoint folders of any layout."""

import json
import subprocess
from contextlib import contextmanager

from safetensors.torch import load_file, save_file

from benchmarks.program import REQUANT

CONFIG = "config.json"
DESCRIPTION = "quant_model_description*.json"
MANIFEST = "requant-manifest.json"


def read_json(folder, pattern):
    (path,) = folder.glob(pattern)
    return json.loads(path.read_text())


def read_tensors(folder):
    (shard,) = folder.glob("*.safetensors")
    return {name: tensor.clone() for name, tensor in load_file(shard).items()}


def parts_of(tensors, module):
    prefix = f"{module}."
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def problems_of(folder, engine, *flags):
    """What `requant verify` reports."""
    command = [REQUANT, "verify", folder, "--json", *(["--engine", engine] if engine else [])]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    result = json.loads(done.stdout)
    messages = [problem["message"] for problem in result["problems"]]
    assert (done.returncode, result["ok"]) == ((1, False) if messages else (0, True))
    return messages


@contextmanager
def edited_json(folder, pattern):
    (path,) = folder.glob(pattern)
    contents = json.loads(path.read_text())
    yield contents
    path.write_text(json.dumps(contents))


@contextmanager
def edited_tensors(folder):
    """Keeps the index true."""
    (shard,) = folder.glob("*.safetensors")
    tensors = read_tensors(folder)
    yield tensors
    save_file(tensors, shard, metadata={"format": "pt"})
    for path in folder.glob("*.index.json"):
        with edited_json(folder, path.name) as index:
            index["weight_map"] = dict.fromkeys(tensors, shard.name)
            index["metadata"]["total_size"] = sum(tensor.nbytes for tensor in tensors.values())
