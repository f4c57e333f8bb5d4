"""hf:// names, against a hub on loopback; and once against the real one."""

import json
import re
import signal
import subprocess
import threading
from itertools import count

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.program import REQUANT
from hub_server import REPOSITORY, Hub, entry_of

NAME = f"hf://{REPOSITORY}"
TOKEN = "hf_SecretForTests"
RTN = ("--method", "rtn")
PROGRAM = REQUANT.resolve()


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".requant" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(paths)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Each shard is longer than a first peek."""
    folder = tmp_path_factory.mktemp("source")
    config = LlamaConfig(
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        vocab_size=1024,
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder, max_shard_size="900KB")
    (folder / "docs").mkdir()
    (folder / "docs" / "说明 #1.md").write_text("模型\n")
    (folder / "empty.py").touch()
    return folder


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = (json.dumps({"input_ids": list(range(i, i + 40))}) for i in range(3))
    (tmp_path / "ids.jsonl").write_text("\n".join(lines))
    served = Hub(files_in(source))
    yield served
    served.close()


def start(hub, *words, **variables):
    """Nothing is inherited, so no request can leave this machine."""
    settings = {"HF_ENDPOINT": hub.url, "TMPDIR": ".", "OMP_WAIT_POLICY": "passive"} | variables
    pipe = subprocess.PIPE
    return subprocess.Popen([PROGRAM, *words], env=settings, stdout=pipe, stderr=pipe, text=True)


def run(hub, *words, status=0, **variables):
    process = start(hub, *words, **variables)
    out, err = process.communicate(timeout=120)
    assert process.returncode == status, err
    return out, err


def figures_in(result):
    """All but its strings, which may hold paths."""
    return re.sub(r': "[^"]*"', "", json.dumps(result))


def shards_of(hub):
    return sorted(name for name in hub.commits[hub.main] if name.endswith(".safetensors"))


def staged(folder):
    return list(folder.glob(".requant-*/*-" + "?" * 64))


def assert_as_from_folder(hub, source, tmp_path, command, *flags):
    run(hub, command, source, "local", *flags)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "local")
    assert not list(tmp_path.glob(".requant-*"))


@pytest.mark.parametrize(
    "words",
    [
        ("convert", "--dtype", "fp16", "--threads", "16"),
        ("convert", "--max-shard-size", "1G"),
        ("quantize", *RTN, "--compress"),
        ("quantize", "--calib", "ids.jsonl"),
        ("quantize", "--calib", "ids.jsonl", "--method", "best"),
    ],
)
def test_a_name_gives_the_bytes_of_a_folder(hub, source, tmp_path, words):
    _, err = run(hub, words[0], NAME, "out", *words[1:])
    assert hub.main in err
    assert hub.downloads() == shards_of(hub)
    assert ("is read 3 times" in err) == ("--calib" in words)
    assert_as_from_folder(hub, source, tmp_path, *words)


def test_every_other_command_takes_a_name(hub, source, tmp_path):
    for origin, statistics in ((NAME, "named"), (source, "local")):
        run(hub, "calibrate", origin, statistics, "--calib", "ids.jsonl")
    assert (tmp_path / "named").read_bytes() == (tmp_path / "local").read_bytes()
    out, _ = run(hub, "eval", source, NAME, "--text", "ids.jsonl", "--json")
    assert [(model["path"], model["kl"]) for model in json.loads(out)["models"]][1] == (NAME, 0)

    run(hub, "quantize", source, "packed", *RTN, "--compress", "--engine", "mindie")
    hub.commit(files_in(tmp_path / "packed"))
    out, _ = run(hub, "verify", NAME, "--json", "--engine", "mindie")
    assert json.loads(out)["checked_bytes"] > 1e6


@pytest.mark.parametrize(
    "words", [("inspect",), ("fit", "--device", "910B"), ("convert", "out", "--dry-run")]
)
def test_headers_are_enough_to_answer(hub, source, tmp_path, words):
    named, local = (
        json.loads(run(hub, words[0], x, *words[1:], "--json")[0]) for x in (NAME, source)
    )
    for key in ("seconds", "memory_bytes"):
        named.pop(key, None), local.pop(key, None)
    for option in named.get("options", []):
        assert option.get("command", "requant x").split()[2:4] in (
            [],
            [NAME, f"model-{option['name']}"],
        )
    assert figures_in(named) == figures_in(local)
    assert not hub.downloads()
    assert [path.name for path in tmp_path.iterdir()] == ["ids.jsonl"]


def test_three_shards_are_on_disk_at_most(hub, tmp_path):
    counts = []
    hub.fault = lambda *_: counts.append(len(staged(tmp_path)))
    run(hub, "convert", NAME, "out", "--threads", "16")
    assert len(shards_of(hub)) > 6
    assert 2 <= max(counts) <= 3


def test_max_kl_counts_as_one_more_reading(hub, source):
    _, err = run(hub, "quantize", NAME, "out", *RTN, "--max-kl", "1", "--text", "ids.jsonl")
    assert "is read 2 times" in err
    assert "to download" not in err
    assert hub.downloads() == shards_of(hub)


def test_without_room_calibration_says_what_it_costs(hub, source, tmp_path):
    faults = {"LD_PRELOAD": str(PROGRAM.parent / "tests" / "libfaults.so")}
    words = ("calibrate", NAME, "named", "--calib", "ids.jsonl")
    _, err = run(hub, *words, FAKE_FREE_BYTES="1000000", status=1, **faults)
    assert "--staging" in err
    assert not hub.downloads()
    _, err = run(hub, *words, FAKE_FREE_BYTES="4000000", **faults)
    assert "read 2 times" in err
    assert "do not fit" in err
    assert len(shards_of(hub)) < len(hub.downloads()) <= 2 * len(shards_of(hub))
    run(hub, "calibrate", source, "local", "--calib", "ids.jsonl")
    assert (tmp_path / "named").read_bytes() == (tmp_path / "local").read_bytes()


def test_each_part_fetches_only_its_share(hub, source, tmp_path):
    parts = [start(hub, "quantize", NAME, "out", *RTN, "--part", f"{k}/3") for k in (1, 2, 3)]
    for part in parts:
        assert (part.communicate(timeout=120), part.returncode)[1] == 0
    assert hub.downloads() == shards_of(hub)
    assert_as_from_folder(hub, source, tmp_path, "quantize", *RTN)


def test_a_killed_run_keeps_its_commit_and_its_bytes(hub, source, tmp_path):
    name, half, reached = shards_of(hub)[4], 300_000, threading.Event()
    data, first_commit = hub.commits[hub.main][name], hub.main

    def stall(request, handler):
        if request.server == "storage" and request.path.endswith(name) and request.last > half:
            if request.first:
                reached.set()
                return handler.answer(503)
            return handler.send_range(data, cut_at=half)

    hub.fault = stall
    process = start(hub, "convert", NAME, "out")
    assert reached.wait(60)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert not (tmp_path / "out" / "config.json").exists()

    hub.fault, hub.requests = None, []
    hub.commit({"config.json": b"{}"})
    assert first_commit in run(hub, "convert", NAME, "out")[1]
    starts = [r.first for r in hub.requests if r.path.endswith(name) and r.last == len(data) - 1]
    assert set(starts) == {half}
    assert_as_from_folder(hub, source, tmp_path, "convert")


def test_a_kill_at_any_request_loses_nothing(hub, source, tmp_path):
    for limit in count(1, 4):
        numbers, started = count(1), []

        def kill(*_, limit=limit, numbers=numbers, started=started):
            if next(numbers) == limit and started:
                started[0].kill()

        hub.fault = kill
        started.append(start(hub, "quantize", NAME, "out", *RTN))
        started[0].communicate(timeout=120)
        if started[0].returncode != -signal.SIGKILL and limit > 1:
            break
    assert limit > 20
    assert_as_from_folder(hub, source, tmp_path, "quantize", *RTN)


def test_a_failure_loses_no_download(hub, source, tmp_path):
    """Calibration keeps all shards, and the hub turns against us at the last."""
    last, words = shards_of(hub)[-1], ("quantize", NAME, "out", "--calib")
    size = len(hub.commits[hub.main][last])
    hub.fault = lambda request, handler: (
        request.path.endswith(last)
        and (request.first, request.last) == (0, size - 1)
        and handler.answer(403, headers={"X-Error-Code": "GatedRepo"})
    )
    _, err = run(hub, *words, "ids.jsonl", status=1)
    assert "is gated" in err
    kept = [path for path in staged(tmp_path) if path.stat().st_size]
    assert len(kept) >= len(shards_of(hub)) - 2

    hub.fault, hub.requests = None, []
    assert "stays in" in run(hub, *words, "mistyped.jsonl", status=2)[1]
    run(hub, *words, "ids.jsonl")
    assert len(hub.downloads()) <= len(shards_of(hub)) - len(kept)
    assert_as_from_folder(hub, source, tmp_path, "quantize", "--calib", "ids.jsonl")


def test_a_model_without_safetensors_is_refused_by_its_name(hub):
    hub.commit({"pytorch_model.bin": b"x"})
    assert f"{NAME}: has no .safetensors" in run(hub, "convert", NAME, "out", status=2)[1]
    assert f"{NAME}/config.json" in run(hub, "fit", NAME, "--device", "910B", status=2)[1]


@pytest.mark.parametrize(("step", "status"), [(1, 0), (-1, 2)])
def test_gptq_is_planned_without_its_group_indexes(hub, step, status):
    rules = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    tensors = {}
    for layer in range(8):
        stem = f"model.layers.{layer}.mlp.up_proj"
        tensors[f"{stem}.qweight"] = torch.zeros(128, 512, dtype=torch.int32)
        tensors[f"{stem}.qzeros"] = torch.zeros(8, 64, dtype=torch.int32)
        tensors[f"{stem}.scales"] = torch.ones(8, 512, dtype=torch.float16)
        tensors[f"{stem}.g_idx"] = torch.tensor([i // 128 for i in range(1024)][::step]).int()
    config = json.dumps({"quantization_config": rules}).encode()
    hub.commit({"config.json": config, "model.safetensors": save(tensors)})
    run(hub, "convert", NAME, "out", status=status)
    assert sum(request.server == "storage" for request in hub.requests) == 2


def damaged(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


PASSING_FAULTS = {
    "server error": lambda handler, _: handler.answer(502, b"<html>"),
    "rate limit": lambda handler, _: handler.answer(429, headers={"Retry-After": 0}),
    "expired link": lambda handler, _: handler.answer(403),
    "cut": lambda handler, data: handler.send_range(data, cut_at=1000),
    "no ranges": lambda handler, data: handler.answer(200, data),
    "other range": lambda handler, data: handler.answer(
        206, data[-9:], {"Content-Range": f"bytes {len(data) - 9}-{len(data) - 1}/{len(data)}"}
    ),
    "damage": lambda handler, data: handler.send_range(damaged(data, len(data) - 1)),
}


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_a_passing_fault_changes_nothing(hub, source, tmp_path, fault):
    struck = set()

    def strike(request, handler):
        """Each request for a shard that ends in a new place."""
        if request.server == "storage" and (request.path, request.last) not in struck:
            struck.add((request.path, request.last))
            data = hub.commits[hub.main][request.path.rpartition("/")[2]]
            return PASSING_FAULTS[fault](handler, data)

    hub.fault = strike
    run(hub, "convert", NAME, "out")
    assert len(struck) == 2 * len(shards_of(hub))
    assert_as_from_folder(hub, source, tmp_path, "convert")


def test_a_mirror_that_ignores_ranges_is_named_once(hub, source, tmp_path):
    def strike(request, handler):
        """Each download is cut halfway, and then sent again from its start."""
        if request.server == "storage":
            data = hub.commits[hub.main][request.path.rpartition("/")[2]]
            if request.first:
                return handler.answer(200, data)
            return handler.send_range(data, cut_at=len(data) // 2)

    hub.fault = strike
    _, err = run(hub, "convert", NAME, "out")
    assert err.count("ignores byte ranges") == 1
    assert_as_from_folder(hub, source, tmp_path, "convert")


@pytest.mark.parametrize("name", ["config.json", "model-00002-of-00008.safetensors"])
def test_a_file_without_its_hash_is_never_used(hub, tmp_path, name):
    data = hub.commits[hub.main][name]
    hub.fault = lambda request, handler: (
        request.path.endswith(name) and handler.send_range(damaged(data, len(data) - 1))
    )
    _, err = run(hub, "convert", NAME, "out", status=1)
    assert f"{name}: does not have the hash" in err
    assert not (tmp_path / "out" / "config.json").exists()


def test_a_header_that_is_not_the_files_is_caught(hub, tmp_path):
    name = shards_of(hub)[1]
    data = hub.commits[hub.main][name]
    false = data.replace(b'"pt"', b'"tf"', 1)
    hub.fault = lambda request, handler: (
        request.path.endswith(name) and request.last < len(data) - 1 and handler.send_range(false)
    )
    assert "is not what the plan was made from" in run(hub, "convert", NAME, "out", status=2)[1]
    assert not (tmp_path / "out" / "config.json").exists()


@pytest.mark.parametrize(("width", "status"), [(4096, 0), (4095, 2)])
def test_packed_experts_are_planned_without_their_shapes(hub, width, status):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    group = {"targets": ["Linear"], "weights": weights | {"group_size": 32}}
    rules = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config = {"quantization_config": rules | {"config_groups": {"group_0": group}}}
    tensors = {}
    for expert in range(8):
        stem = f"model.layers.0.mlp.experts.{expert}.up_proj.weight"
        tensors[f"{stem}_packed"] = torch.zeros(256, 512, dtype=torch.int32)
        tensors[f"{stem}_scale"] = torch.ones(256, 128, dtype=torch.bfloat16)
        tensors[f"{stem}_shape"] = torch.tensor([256, width], dtype=torch.int32)
    hub.commit({"config.json": json.dumps(config).encode(), "model.safetensors": save(tensors)})
    run(hub, "convert", NAME, "out", status=status)
    assert sum(request.server == "storage" for request in hub.requests) == 2


def test_the_token_goes_to_the_hub_alone(hub, tmp_path):
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    for settings in ({"HF_TOKEN": TOKEN}, {"HF_HOME": "."}):
        hub.requests.clear()
        texts = run(hub, "convert", NAME, "out", "--force", **settings)
        sent = {(request.server, request.authorization) for request in hub.requests}
        assert sent == {("hub", f"Bearer {TOKEN}"), ("storage", None)}
        written = (path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
        assert not any(TOKEN.encode() in data for data in (*written, "".join(texts).encode()))
    _, err = run(hub, "inspect", NAME, HF_TOKEN=f"{TOKEN}\nHost: x", status=2)
    assert TOKEN not in err


def test_a_proxy_is_used(hub):
    hub.commit({"config.json": hub.commits[hub.main]["config.json"]})
    proxy = hub.servers["storage"].url
    run(hub, "fit", NAME, "--device", "910B", http_proxy=proxy)
    assert {(request.server, request.is_proxied) for request in hub.requests} == {("storage", True)}


@pytest.mark.parametrize("path", ["../x", "/x", "a/../../x", "a//b", "./a", "a\nb", "a\0b", ""])
def test_a_file_name_cannot_leave_its_folder(hub, tmp_path, path):
    hub.commit({path: b"x"})
    assert "cannot be kept inside" in run(hub, "convert", NAME, "out", status=2)[1]
    assert [path.name for path in tmp_path.iterdir()] == ["ids.jsonl"]


MASKED = json.dumps([entry_of("a.zst", b"") | {"lfs": {"oid": "*" * 64}}]).encode()
REFUSALS = {
    "is gated": ("/resolve/", 2, (403, b"", {"X-Error-Code": "GatedRepo"})),
    "HF_TOKEN to a token of that": ("/tree/", 2, (200, MASKED)),
    "does not accept the token": (
        "/api/",
        2,
        (401, b"", {"X-Error-Message": "Invalid credentials"}),
    ),
    "rate limit is reached": ("/api/", 1, (429, b"", {"RateLimit": '"api";r=0;t=4000'})),
    "names a hub or a mirror": ("/api/", 1, (200, b"<html>Sign in</html>")),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_each_refusal_has_its_message(hub, message):
    part, status, answer = REFUSALS[message]
    hub.fault = lambda request, handler: part in request.path and handler.answer(*answer)
    assert message in run(hub, "convert", NAME, "out", status=status)[1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://org/other", "is not found"),
        (f"{NAME}@v9", "no such revision"),
        ("hf://model", "hf://ORG/NAME"),
        ("hf://org/../model", "hf://ORG/NAME"),
        (f"{NAME}/config.json", "hf://ORG/NAME"),
    ],
)
def test_a_wrong_name_is_refused(hub, name, message):
    assert message in run(hub, "inspect", name, status=2)[1]


def test_a_revision_is_honoured(hub):
    first = hub.main
    hub.commit({})
    assert first in run(hub, "inspect", f"{NAME}@{first}")[1]


def test_nothing_else_uses_the_network(hub, source):
    run(hub, "inspect", REPOSITORY, status=2)
    run(hub, "convert", source, "out")
    assert "does not upload" in run(hub, "convert", source, NAME, status=2)[1]
    assert "HF_HUB_OFFLINE" in run(hub, "inspect", NAME, HF_HUB_OFFLINE="1", status=2)[1]
    assert not hub.requests


def test_a_hub_that_does_not_answer_is_named_soon(hub):
    hub.fault = lambda _, handler: setattr(handler, "close_connection", True) or True
    _, err = run(hub, "inspect", NAME, status=1)
    assert hub.url in err
    assert "set HF_ENDPOINT to a mirror" in err


def test_smollm2_by_name_is_as_from_its_folder(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    for origin, output in ((f"hf://{name}", "named"), (folder, "local")):
        subprocess.run([PROGRAM, "quantize", origin, tmp_path / output, *RTN], check=True)
    for file in ("model.safetensors", "config.json", "tokenizer.json"):
        assert (tmp_path / "named" / file).read_bytes() == (tmp_path / "local" / file).read_bytes()
