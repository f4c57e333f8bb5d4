"""An MTP layer is calibrated and rotated with its model. transformers has no such layer, so its
decoder layer is run as a model of one layer, behind the projection as vLLM and MindIE apply it."""

from copy import deepcopy
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.draft import ENGINES, Joiner, read_weights
from benchmarks.program import requant
from checkpoints import read_config, read_tensors, write_source
from families import MIXTURES, Text, Variant
from loading import logits_of
from release_folders import is_mtp, load_tensors, write_release
from releases import FULL, RELEASES, text_config_of

# With every expert picked, no token changes its experts on a near tie.
ALL_EXPERTS = {"n_routed_experts": 3, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1}
# Some linear must be quantized.
IDLE = "layers.0.mlp.down_proj"


@dataclass
class Case:
    variant: Variant
    layer: str
    joiner: tuple[str, str, str]
    final_norm: str
    lone_settings: dict
    prefix: str = "model."
    offset: float = 0


def deepseek_case(variant, **lone_settings):
    layer = f"model.layers.{variant.config()['num_hidden_layers']}"
    joiner = tuple(f"{layer}.{name}" for name in ("enorm", "hnorm", "eh_proj"))
    settings = {"first_k_dense_replace": 0, **lone_settings}
    return Case(
        variant.changed(**ALL_EXPERTS), layer, joiner, f"{layer}.shared_head.norm", settings
    )


CASES = {
    "deepseek-r1": deepseek_case(MIXTURES["deepseek-r1"]),
    "glm-5": deepseek_case(RELEASES["glm-5"], indexer_types=["full"], mlp_layer_types=["sparse"]),
    "ernie": Case(
        MIXTURES["ernie"].changed(moe_num_experts=3),
        "model.mtp_block.0",
        ("model.mtp_emb_norm.0", "model.mtp_hidden_norm.0", "model.mtp_linear_proj.0"),
        "model.norm",
        {"moe_layer_start_index": 1},
    ),
    "qwen3.5": Case(
        RELEASES["qwen3.5"],
        "mtp.layers.0",
        ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"),
        "mtp.norm",
        {"layer_types": [FULL]},
        prefix="model.language_model.",
        offset=1,
    ),
}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return Text(tmp_path_factory.mktemp("text") / "text.jsonl", [150, 120, 100])


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return torch.cat(Text(tmp_path_factory.mktemp("text") / "text.jsonl", [128, 128]).samples)


def lone_model(case, config, tensors):
    """The MTP layer and its final norm, between the model's own embedding and head."""
    config = deepcopy(config)
    kept = {
        name: tensor
        for name, tensor in tensors.items()
        if not is_mtp(config, name) and not name.startswith(f"{case.prefix}layers.")
    }
    own = (*case.joiner, f"{case.layer}.shared_head", f"{case.layer}.embed_tokens")
    for name, tensor in tensors.items():
        if name.startswith(f"{case.layer}.") and not name.startswith(own):
            kept[name.replace(case.layer, f"{case.prefix}layers.0")] = tensor
    kept[f"{case.prefix}norm.weight"] = tensors[f"{case.final_norm}.weight"]
    text_config_of(config).update(num_hidden_layers=1, **case.lone_settings)
    return load_tensors(config, kept)


class Drafter:
    def __init__(self, case, folder):
        config, tensors = read_config(folder), read_tensors(folder)
        weights = read_weights(folder)
        *norms, weight = (weights[f"{name}.weight"] for name in case.joiner)
        self.joiner = Joiner(*(norm + case.offset for norm in norms), weight)
        self.model, self.layer = load_tensors(config, tensors), lone_model(case, config, tensors)

    @torch.no_grad()
    def logits(self, tokens, is_normed):
        states = self.joiner.states(self.model, tokens, is_normed)
        return self.layer(inputs_embeds=states, use_cache=False).logits


def distance(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


def quantize(source, method, text, *flags):
    output = source.with_name(method)
    requant("quantize", source, output, "--method", method, "--calib", *text.flags, *flags)
    return output


def with_norms(case, source, model_factors, own_factors):
    """A copy in which the two final norms multiply by these, and the idle linear is all zeros."""
    tensors = read_tensors(source)
    tensors[f"{case.prefix}{IDLE}.weight"].zero_()
    for name, factors in ((case.final_norm, own_factors), (f"{case.prefix}norm", model_factors)):
        tensors[f"{name}.weight"] = (factors - case.offset).bfloat16()
    return write_source(source.with_name("changed"), read_config(source), tensors)


@pytest.mark.parametrize("name", CASES)
def test_smoothing_lowers_the_error_of_the_drafts(tmp_path, text, unseen, name):
    case = CASES[name]
    source = write_release(tmp_path / "source", case.variant, outliers=True, mtp=True)
    only_mtp = ["--skip", "re:.*", "--layer", f"{case.layer}.*=w8a8"]
    wanted = Drafter(case, source).logits(unseen, True)

    rounded, smoothed = (
        distance(
            Drafter(case, quantize(source, method, text, *only_mtp)).logits(unseen, True), wanted
        )
        for method in ("rtn", "smooth")
    )

    assert smoothed < min(0.7 * rounded, 0.05)


@pytest.mark.parametrize("name", CASES)
def test_rotation_is_exact_where_no_norm_sees_another_rms(tmp_path, text, unseen, name):
    """So it is if the final norms' weights differ only in their signs, and by one factor.
    What is left comes of the epsilon in the norms, which is large here."""
    case = CASES[name]
    source = write_release(tmp_path / "source", case.variant, mtp=True)
    signs = torch.randn(2, 96).sign()
    source = with_norms(case, source, 2 * signs[0], 0.5 * signs[1])

    only_idle = ["--skip", "re:.*", "--layer", f"{case.prefix}{IDLE}=w8a8"]

    output = quantize(source, "best", text, "--dtype", "fp16", *only_idle)

    before, after = Drafter(case, source), Drafter(case, output)
    assert (
        after.model.get_input_embeddings()
        .weight.ne(before.model.get_input_embeddings().weight)
        .any()
    )
    assert distance(logits_of(after.model, unseen), logits_of(before.model, unseen)) < 0.01
    assert distance(after.logits(unseen, True), before.logits(unseen, True)) < 0.02


@pytest.mark.parametrize("engine", ENGINES)
def test_a_rotated_layer_drafts_as_the_sources_does_under_that_server(
    tmp_path, text, unseen, engine
):
    case = CASES["deepseek-r1"]
    source = write_release(tmp_path / "source", case.variant, mtp=True)
    flags = [
        "--engine",
        engine,
        "--format",
        "ascend" if engine == "mindie" else "compressed-tensors",
    ]
    output = quantize(source, "best", text, "--scheme", "w8a8", *flags)
    weights = {
        name: tensor
        for name, tensor in read_weights(output).items()
        if name in read_tensors(source)
    }
    before = Drafter(case, source)
    after = Drafter(case, write_source(tmp_path / "decoded", read_config(source), weights))

    found = after.logits(unseen, ENGINES[engine])
    near, far = (
        distance(found, before.logits(unseen, each))
        for each in (ENGINES[engine], not ENGINES[engine])
    )

    print(f"{near:.3f} from the source under this server, and {far:.3f} under the other")
    assert near < far / 2
    for copy, own in (("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head")):
        assert torch.equal(weights[f"{case.layer}.{copy}.weight"], weights[f"{own}.weight"])


def test_the_ranges_cover_what_either_server_gives_the_layer(tmp_path):
    case = CASES["deepseek-r1"]
    source = write_release(tmp_path / "source", case.variant, mtp=True)
    text = Text(tmp_path / "text.jsonl", [600, 600])
    flags = ["--precision", "fp32", "--calib", *text.flags]
    requant("calibrate", source, tmp_path / "statistics", *flags)
    summary = load_file(tmp_path / "statistics")[f"{case.layer}.self_attn.q_a_proj.summary"]
    drafter = Drafter(case, source)

    with torch.no_grad():
        norm = drafter.layer.model.layers[0].input_layernorm
        inputs = torch.cat(
            [
                norm(drafter.joiner.states(drafter.model, sample, is_normed))
                for sample, is_normed in zip(text.samples, (True, False), strict=True)
            ]
        )

    assert summary[:2].tolist() == pytest.approx(
        [inputs.min().item(), inputs.max().item()], rel=1e-4
    )
