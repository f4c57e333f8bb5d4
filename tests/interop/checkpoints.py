"""Writing sources, and reading and comparing outputs, through the safetensors library."""

import json

import torch
from safetensors.torch import load_file

from benchmarks.folders import INDEX, write_folder

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16"}


def write_source(folder, config, *shards):
    write_folder(folder, config, shards, len(shards))
    return folder


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def read_tensors(folder):
    """Every tensor in the folder, after checking that its index, if any, is true."""
    shards = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    places = [(name, file) for file, shard in shards.items() for name in shard]
    tensors = {name: shards[file][name] for name, file in places}
    if list(shards) != ["model.safetensors"] or (folder / INDEX).exists():
        index = json.loads((folder / INDEX).read_text())
        assert sorted(index["weight_map"].items()) == sorted(places)
        assert index["metadata"]["total_size"] == total_bytes(tensors)
    return tensors


def total_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def cast(tensors, dtype):
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def assert_same_bytes(actual, expected):
    """Unlike a comparison of values, this tells -0 from +0."""
    assert sorted(actual) == sorted(expected)
    for name, want in expected.items():
        got = actual[name]
        assert (name, got.dtype, got.shape) == (name, want.dtype, want.shape)
        wrong = int(as_bytes(got).ne(as_bytes(want)).count_nonzero())
        assert wrong == 0, f"{name}: {wrong} of {want.nbytes} bytes differ"


def as_bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8)
