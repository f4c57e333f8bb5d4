"""Records what a release writes, for tests/suite/released.c to hold later releases to.

Usage: python3 tests/release/record.py PATH/TO/requant tests/release/VERSION.tar.gz

Run it once for a release, with that release's program; it needs strace. An archive keeps the
modification times, which a run's identity holds, and the modes that MindIE demands.
"""

import json
import math
import os
import random
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HIDDEN, INNER, VOCABULARY = 32, 48, 64

# The output of each is named by its third word.
EXACT = [
    "convert dense fp16 --dtype fp16",
    "convert dense compressed --compress",
    "convert moe moe-bf16",
    "convert moe moe-fp32 --dtype fp32 --max-shard-size 64K",
    "quantize dense w8a8 --method rtn",
    "quantize dense w8a16 --method rtn --scheme w8a16 --skip *.down_proj",
    "quantize dense fp8 --method rtn --scheme fp8",
    "quantize dense ascend --method rtn --device 910B",
    "quantize dense legacy --method rtn --format ascend-legacy --dtype fp16",
    "quantize moe moe-w8a8 --method rtn --compress",
    "quantize moe moe-ascend --method rtn --device 910B --engine vllm-ascend",
    "quantize dense from-stats --stats dense.stats",
    "quantize dense static-from-stats --stats dense.stats --scheme w8a8-static --device 910B",
    "quantize moe moe-from-stats --stats moe.stats",
    "quantize static-from-stats repacked --format compressed-tensors",
]
CALIBRATED = [
    "quantize dense smooth --calib ids.jsonl",
    "quantize dense best --calib ids.jsonl --method best",
    "quantize dense fp8-smooth --calib ids.jsonl --scheme fp8",
    "quantize dense fp8-best --calib ids.jsonl --scheme fp8 --method best",
    "quantize moe moe-static --calib ids.jsonl --scheme w8a8-static --device 910B",
]
STATISTICS = [
    "calibrate dense dense.stats --calib ids.jsonl",
    "calibrate moe moe.stats --calib ids.jsonl",
]
REPORTS = [
    "inspect moe",
    "verify ascend --device 910B",
    "fit dense --device 910B --count 2",
    "eval dense w8a8 --text ids.jsonl",
    "quantize dense planned --calib ids.jsonl --dry-run",
    "convert dense shared --part 1/2 --compress",
]
# Each is killed as it renames its n-th file.
KILLED = [
    (4, "quantize dense killed-rtn --method rtn"),
    (3, "quantize dense killed-smooth --calib ids.jsonl"),
    (8, "quantize dense killed-writing --calib ids.jsonl"),
    (3, "quantize dense killed-best --calib ids.jsonl --method best"),
    (2, "calibrate dense killed.stats --calib ids.jsonl"),
]


def floats(shape, mean=0.0, dtype="BF16"):
    words = [struct.pack("<f", random.gauss(mean, 0.1)) for _ in range(math.prod(shape))]
    return dtype, shape, b"".join(word[2:] if dtype == "BF16" else word for word in words)


def fp8(module, rows, cols):
    codes = bytes(random.randrange(0x78) | random.randrange(2) << 7 for _ in range(rows * cols))
    grid = [math.ceil(rows / 16), math.ceil(cols / 16)]
    scales = b"".join(struct.pack("<f", random.uniform(1e-3, 2e-3)) for _ in range(math.prod(grid)))
    return {
        f"{module}.weight": ("F8_E4M3", [rows, cols], codes),
        f"{module}.weight_scale_inv": ("F32", grid, scales),
    }


def bf16(module, rows, cols):
    return {f"{module}.weight": floats([rows, cols])}


def norms(parent, **widths):
    return {f"{parent}.{name}.weight": floats([width], 1) for name, width in widths.items()}


def mlp(name, width, linear):
    gate_up = linear(f"{name}.gate_proj", width, HIDDEN) | linear(f"{name}.up_proj", width, HIDDEN)
    return gate_up | linear(f"{name}.down_proj", HIDDEN, width)


def qwen2_layer(name):
    tensors = norms(name, input_layernorm=HIDDEN, post_attention_layernorm=HIDDEN)
    for projection, rows in (("q", HIDDEN), ("k", 16), ("v", 16)):
        tensors |= bf16(f"{name}.self_attn.{projection}_proj", rows, HIDDEN)
        tensors[f"{name}.self_attn.{projection}_proj.bias"] = floats([rows])
    tensors |= bf16(f"{name}.self_attn.o_proj", HIDDEN, HIDDEN)
    return tensors | mlp(f"{name}.mlp", INNER, bf16)


def deepseek_layer(name, is_sparse):
    tensors = norms(name, input_layernorm=HIDDEN, post_attention_layernorm=HIDDEN)
    tensors |= norms(f"{name}.self_attn", q_a_layernorm=16, kv_a_layernorm=16)
    for module, rows, cols in (
        ("q_a_proj", 16, HIDDEN),
        ("q_b_proj", 48, 16),
        ("kv_a_proj_with_mqa", 20, HIDDEN),
        ("kv_b_proj", 64, 16),
        ("o_proj", HIDDEN, 32),
    ):
        tensors |= fp8(f"{name}.self_attn.{module}", rows, cols)
    if not is_sparse:
        return tensors | mlp(f"{name}.mlp", INNER, fp8)
    for expert in ("experts.0", "experts.1", "experts.2", "experts.3", "shared_experts"):
        tensors |= mlp(f"{name}.mlp.{expert}", 16, fp8)
    tensors[f"{name}.mlp.gate.e_score_correction_bias"] = floats([4], dtype="F32")
    return tensors | bf16(f"{name}.mlp.gate", 4, HIDDEN)


def write_model(folder, config, shards):
    folder.mkdir()
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        header, data = {}, b""
        for name, (dtype, shape, values) in tensors.items():
            offsets = [len(data), len(data) + len(values)]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
            data += values
        text = json.dumps(header).encode()
        shard = f"model-{number:05}-of-{len(shards):05}.safetensors"
        (folder / shard).write_bytes(struct.pack("<Q", len(text)) + text + data)
        weight_map |= dict.fromkeys(tensors, shard)
    common = {
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": 4096,
        "torch_dtype": "bfloat16",
        "transformers_version": "4.51.0",
    }
    letters = {chr(ord("a") + i): i for i in range(26)}
    for name, content in (
        ("config.json", common | config),
        ("model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map}),
        ("tokenizer.json", {"model": {"type": "BPE", "vocab": letters, "merges": []}}),
    ):
        (folder / name).write_text(json.dumps(content))


def write_sources(folder):
    random.seed(0)
    ends = bf16("model.embed_tokens", VOCABULARY, HIDDEN) | norms("model", norm=HIDDEN)
    write_model(
        folder / "dense",
        {"model_type": "qwen2", "num_key_value_heads": 2, "tie_word_embeddings": True},
        [ends, *(qwen2_layer(f"model.layers.{i}") for i in range(3))],
    )
    deepseek = {
        "model_type": "deepseek_v3",
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]},
    }
    layers = [deepseek_layer(f"model.layers.{i}", is_sparse=i > 0) for i in range(3)]
    write_model(folder / "moe", deepseek, [ends | bf16("lm_head", VOCABULARY, HIDDEN), *layers])
    samples = [{"input_ids": random.choices(range(VOCABULARY), k=64)} for _ in range(4)]
    (folder / "ids.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples))


def record(program, folder):
    def run(line, before=(), check=True):
        words = [*before, program, *line.split(), "--threads", "1"]
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=check)
        # An archive's times are exact only to the second.
        for path in folder.glob("*/*"):
            os.utime(path, (0, int(path.stat().st_mtime)))
        return done.stdout

    def results(lines):
        return {line: json.loads(run(f"{line} --json")) for line in lines}

    write_sources(folder)
    commands = ["convert", "quantize", "calibrate", "eval", "verify", "inspect", "fit"]
    index = {
        "help": {command: run(f"{command} --help") for command in commands},
        "statistics": results(STATISTICS),
        "exact": results(EXACT),
        "calibrated": results(CALIBRATED),
        "reports": results(REPORTS),
        "killed": {line: None for _, line in KILLED},
    }
    for count, line in KILLED:
        kill = f"inject=rename:signal=KILL:when={count}"
        run(line, ["strace", "-f", "-o", "/dev/null", "-e", kill], check=False)
    (folder / "index.json").write_text(json.dumps(index, indent=1))


def main():
    program, archive = (Path(word).resolve() for word in sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "w:gz") as out:
        record(program, Path(scratch))
        for path in sorted(Path(scratch).iterdir()):
            out.add(path, path.name)


main()
