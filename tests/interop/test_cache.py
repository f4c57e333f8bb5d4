"""The scales of --kv-cache, and its simulation, against what transformers puts in its cache."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3Config

from benchmarks.models import load_model
from benchmarks.program import requant
from benchmarks.samples import write_samples

SAMPLES = torch.randint(100, (4, 64), generator=torch.Generator().manual_seed(0))
FLAGS = {"int8": ("--engine", "vllm-ascend"), "fp8": ()}
# So that the cache is nearly all that is rounded.
ONE_LAYER = "--skip", "re:.*", "--layer", "*.1.mlp.down_proj=w8a16"
ALL_LAYERS = "--scheme", "w8a16"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "vocab_size": 100}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen3Config(num_hidden_layers=2, initializer_range=0.1, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for layer in model.model.layers:  # Channels of unequal size, as in trained models.
        layer.self_attn.k_norm.weight.data *= torch.randn(32).exp()
        layer.self_attn.v_proj.weight.data *= torch.randn(64, 1).exp()
    folder = tmp_path_factory.mktemp("source")
    model.save_pretrained(folder)
    write_samples(folder.parent / "cache.jsonl", SAMPLES.tolist())
    return folder


def quantize(source, folder, code, *flags):
    """The tensors, and the float model that the weights stand for."""
    text = "--calib", source.parent / "cache.jsonl"
    requant("quantize", source, folder / "out", "--kv-cache", code, *FLAGS[code], *text, *flags)
    requant("convert", folder / "out", folder / "decoded", "--dtype", "fp32")
    (shard,) = (folder / "out").glob("*.safetensors")
    return load_file(shard), load_model(folder / "decoded")


def limits_of(tensors, layer, part):
    """The largest magnitude that the cache holds, [heads, 1, width] or one for all."""
    prefix = f"model.layers.{layer}.self_attn.{part}"
    if f"{prefix}_scale" in tensors:
        return tensors[f"{prefix}_scale"].float() * 448
    return tensors[f"{prefix}_proj.kv_cache_scale"].float().view(2, 1, 32) * 127


@torch.no_grad()
def cached(model, first_position=0):
    positions = torch.arange(first_position, first_position + SAMPLES.shape[1])[None]
    return model(SAMPLES, position_ids=positions, use_cache=True).past_key_values.layers


@pytest.mark.parametrize("method", ["rtn", "smooth", "best"])
@pytest.mark.parametrize("code", FLAGS)
def test_scales_reach_what_is_cached_and_little_more(tmp_path, source, code, method):
    tensors, model = quantize(source, tmp_path, code, "--method", method, *ALL_LAYERS)

    for number, layer in enumerate(cached(model)):
        for part, values in ("k", layer.keys), ("v", layer.values):
            shares = (values.abs() / limits_of(tensors, number, part)).amax((0, 2))
            assert 0.75 < shares.max() < 1.06
            assert code == "fp8" or part == "k" or shares.median() > 0.75


def test_keys_are_not_clipped_far_beyond_the_samples_length(tmp_path, source):
    tensors, model = quantize(source, tmp_path, "int8", "--method", "rtn", *ONE_LAYER)

    for near, far, number in zip(cached(model), cached(model, 20000), range(2), strict=True):
        assert (far.keys.abs() / limits_of(tensors, number, "k")).max() < 1.01
        assert (far.keys.abs().amax((0, 2)) / near.keys.abs().amax((0, 2))).max() > 2


class RoundedCache(DynamicCache):
    def __init__(self, tensors, code):
        super().__init__()
        self.tensors, self.code = tensors, code

    def rounded(self, x, layer, part):
        shares = x / limits_of(self.tensors, layer, part)
        if self.code == "fp8":
            shares = (shares * 448).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 448
        else:
            shares = (shares * 127).round().clamp(-128, 127) / 127
        return shares * limits_of(self.tensors, layer, part)

    def update(self, keys, values, layer, *others):
        pair = self.rounded(keys, layer, "k"), self.rounded(values, layer, "v")
        return super().update(*pair, layer, *others)


@pytest.mark.parametrize("code", FLAGS)
@torch.no_grad()
def test_eval_rounds_the_cache(tmp_path, source, code):
    tensors, model = quantize(source, tmp_path, code, "--method", "rtn", *ONE_LAYER)

    result = requant("eval", source, tmp_path / "out", "--text", source.parent / "cache.jsonl")

    exact = load_model(source)(SAMPLES).logits.log_softmax(-1)
    with_cache, without = (
        float((exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean())
        for logits in (
            model(SAMPLES, past_key_values=RoundedCache(tensors, code)).logits,
            model(SAMPLES).logits,
        )
    )
    assert with_cache > 3 * without
    assert result["models"][1]["kl"] == pytest.approx(with_cache, rel=0.02)
