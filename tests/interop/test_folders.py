"""From an untidy folder, requant takes the weights that transformers takes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.folders import INDEX
from benchmarks.program import REQUANT, requant
from checkpoints import assert_same_bytes


def small_llama():
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        dtype="bfloat16",
    )
    return LlamaForCausalLM(config).bfloat16()


def assert_converts_to_the_same_model(source, output):
    requant("convert", source, output)
    expected, actual = (LlamaForCausalLM.from_pretrained(path) for path in (source, output))
    assert_same_bytes(actual.state_dict(), expected.state_dict())


def save_pytorch_shards(state, folder):
    places = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)}
    for file in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_command_for_pytorch_files_works_as_printed(tmp_path, is_sharded):
    source, output, model = tmp_path / "it's a model", tmp_path / "output", small_llama()
    model.config.save_pretrained(source)
    if is_sharded:
        save_pytorch_shards(model.state_dict(), source)
    else:
        torch.save(model.state_dict(), source / "pytorch_model.bin")
    refusal = subprocess.run(
        [REQUANT, "convert", source, output], capture_output=True, text=True, check=False
    )
    assert refusal.returncode == 2

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = refusal.stderr.splitlines()[-1].removeprefix("requant: error: ")
    subprocess.run(["sh", "-c", command], env=os.environ | {"PATH": path}, check=True)

    assert_converts_to_the_same_model(source, output)


def test_a_stale_index_beside_a_whole_file(tmp_path):
    source = tmp_path / "source"
    small_llama().save_pretrained(source, max_shard_size="4KB")
    index = (source / INDEX).read_text()
    small_llama().save_pretrained(source)
    (source / INDEX).write_text(index)

    assert_converts_to_the_same_model(source, tmp_path / "output")
