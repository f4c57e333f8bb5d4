"""Models in the published releases' layouts run as in transformers, and `smooth` and `best` keep
their function, in the parts that requant does not run too."""

import re
from copy import deepcopy
from functools import cache, cached_property

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.program import requant
from checkpoints import read_config, read_tensors, write_source
from families import Text, perplexity, without_ties
from images import prompt_with_image
from release_folders import OFFSET_NORM, load_release, load_tensors, write_release
from releases import RELEASE_VARIANTS, RELEASES

# tests/golden has each release as it is, with routers that choose.
MODELS = {name: without_ties(each) for name, each in RELEASES.items()} | {
    "qwen3.5": RELEASE_VARIANTS["qwen3.5-tied"],
    "qwen3-vl": RELEASE_VARIANTS["qwen3-vl-tied"],
    "gemma3": RELEASES["gemma3"].changed(head_dim=16, num_hidden_layers=2),
}
WITH_TOWER = [name for name, release in MODELS.items() if release.outer]
WITH_INDEXER = ["glm-5", "deepseek-v3.2"]
# A norm after each block keeps Gemma's residual stream from being rotated.
ROTATED = [name for name in MODELS if "gemma" not in name]
REACH = 16

# Noise that stands for FP16's and INT8's rounding moves a weight by up to this share of itself.
ROUNDING = {"rotation": 2**-11, "smooth": 2**-6}
ONE_THREAD = ["--threads", "1"]  # More would only wait for each other.


class Case:
    """A source with outliers. Each output is made when a test first asks for it."""

    def __init__(self, folder, name):
        self.folder, self.release = folder, MODELS[name]
        self.source = write_release(folder / "source", self.release, outliers=True)
        self.reference = load_release(self.source)
        self.text = Text(folder / "text.jsonl", [100, 80, 60])
        self.unseen = Text(folder / "unseen.jsonl", [140, 2, 40])
        self.output, self.model = cache(self.output), cache(self.model)

    def output(self, method):
        flags = ["--method", method, *ONE_THREAD]
        if method != "rtn":
            flags += ["--calib", *self.text.flags]
        if "linear_conv_kernel_dim" in self.release.settings:  # The vendors leave it float.
            flags += ["--layer", "*.linear_attn.*=w8a8"]
        requant("quantize", self.source, self.folder / method, *flags)
        return self.folder / method

    def model(self, method):
        return load_release(self.output(method))

    @cached_property
    def rotated(self):
        """Float models before and after the rotations alone. Some layer must be quantized, so the
        first attention's output is made all zeros."""
        config, tensors = read_config(self.source), read_tensors(self.source)
        first = r"(.*model\.layers\.0\.(self|linear)_attn\.(o|out)_proj|layers\.0\.attn\.wo_b)"
        (idle,) = (name for name in tensors if re.fullmatch(rf"{first}\.weight", name))
        tensors[idle] = torch.zeros_like(tensors[idle])
        idle = idle.removesuffix(".weight")
        source, output = (
            write_source(self.folder / "idle", config, tensors),
            self.folder / "rotated",
        )
        flags = ["--dtype", "fp16", "--skip", f"re:(?!{idle}$).*", "--layer", f"{idle}=w8a8"]
        flags += ["--method", "best", "--calib", *self.text.flags, *ONE_THREAD]
        requant("quantize", source, output, *flags)
        return load_release(source), load_release(output)

    def pair(self, change):
        """Before and after."""
        return self.rotated if change == "rotation" else (self.reference, self.model(change))


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    return cache(lambda name: Case(tmp_path_factory.mktemp("release"), name))


def assert_same_logits(before, after, rounding, **inputs):
    """They move about as far as noise in the weights would move them."""
    noisy = deepcopy(before).requires_grad_(False)
    for weight in noisy.parameters():
        weight *= 1 + torch.empty_like(weight).uniform_(-rounding, rounding)
    with torch.no_grad():
        wanted, *others = (
            each(**inputs, use_cache=False).logits for each in (before, noisy, after)
        )

    noise, error = ((logits - wanted).norm() / wanted.norm() for logits in others)

    print(f"logits move by {error:.1e}, which is {error / noise:.2f} of noise")
    assert error < 1.5 * noise


def assert_same_perplexity(folder, model, text):
    (result,) = text.evaluate(folder, *ONE_THREAD)
    assert result["perplexity"] == pytest.approx(perplexity(model, text.samples), rel=2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_perplexity(case_of, name):
    case = case_of(name)

    assert_same_perplexity(case.source, case.reference, case.unseen)


# transformers saves Kimi's layers under a name that no server reads. DeepSeek-V4 is run only under
# the names of its release.
@pytest.mark.parametrize(
    "name", [name for name in MODELS if name not in ("kimi-k2.5", "deepseek-v4")]
)
def test_perplexity_as_transformers_saves_it(tmp_path, case_of, name):
    """A fine-tuned model has the config and the names that transformers gives it."""
    case = case_of(name)
    case.reference.save_pretrained(tmp_path)

    assert_same_perplexity(tmp_path, case.reference, case.unseen)


@pytest.mark.parametrize("change", ROUNDING)
@pytest.mark.parametrize("name", MODELS)
def test_the_logits_of_text_stay(case_of, name, change):
    case = case_of(name)

    assert_same_logits(*case.pair(change), ROUNDING[change], input_ids=case.unseen.samples[0])


@pytest.mark.parametrize("name", MODELS)
def test_the_stream_is_rotated(case_of, name):
    """Rescaling rows or columns would keep every sign."""
    before, after = (model.get_input_embeddings().weight for model in case_of(name).rotated)

    kept_signs = (before.sign() == after.sign()).float().mean()

    assert (kept_signs < 0.8) == (name in ROTATED)


@pytest.mark.parametrize("name", WITH_TOWER)
def test_the_logits_of_an_image_stay(case_of, name):
    before, after = case_of(name).rotated

    assert_same_logits(before, after, ROUNDING["rotation"], **prompt_with_image(before.config))


def picked_keys(model, tokens):
    """[indexers, queries, keys]: what each query picks, if it may pick only a few."""
    indexers = [each for name, each in model.named_modules() if name.endswith(".indexer")]
    picks = []

    def watch(indexer, arguments, keywords, _):
        usual, indexer.index_topk = indexer.index_topk, REACH
        picks.append(indexer.forward(*arguments, **keywords)[0, 2 * REACH :].long())
        indexer.index_topk = usual

    hooks = [each.register_forward_hook(watch, with_kwargs=True) for each in indexers]
    with torch.no_grad():
        model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.nn.functional.one_hot(torch.stack(picks), tokens.shape[1]).sum(dim=2)


@pytest.mark.parametrize("change", ["rotation", "smooth", "best"])
@pytest.mark.parametrize("name", WITH_INDEXER)
def test_each_indexer_picks_the_same_keys(case_of, name, change):
    case = case_of(name)

    before, after = (picked_keys(model, case.unseen.samples[0]) for model in case.pair(change))

    shares = (before * after).sum(dim=(1, 2)) / before.sum(dim=(1, 2))
    print(f"shares of the picks that stay: {shares}")
    assert shares.min() > (0.98 if change == "rotation" else 0.85)


@pytest.mark.parametrize("name", WITH_INDEXER)
def test_a_sample_past_the_indexers_reach_is_refused(tmp_path, case_of, name):
    original = case_of(name).source
    config, tensors = read_config(original) | {"index_topk": REACH}, read_tensors(original)
    source = write_source(tmp_path / "source", config, tensors)
    longest, too_long = (Text(tmp_path / f"{n}.jsonl", [REACH, n]) for n in (REACH, REACH + 1))

    assert_same_perplexity(source, load_tensors(config, tensors), longest)
    with pytest.raises(RuntimeError, match=f"indexer.*--seq-len {REACH}"):
        too_long.evaluate(source)
    with pytest.raises(RuntimeError, match=f"indexer.*--seq-len {REACH}"):
        requant("quantize", source, tmp_path / "output", "--calib", *too_long.flags)


def norm_factors(model):
    """What each norm of the text model multiplies by."""
    return {
        name: norm.weight.double() + bool(re.fullmatch(OFFSET_NORM, type(norm).__name__))
        for name, norm in model.get_decoder().named_modules()
        if "layernorm" in name
    }


@pytest.mark.parametrize("name", MODELS)
def test_norms_take_their_divisors_exactly(case_of, name):
    """No consumer would make up for rounding a norm's weight."""
    case = case_of(name)
    statistics = load_file(case.output("smooth") / ".requant" / "statistics.safetensors")
    divisors = [each[0].double() for key, each in statistics.items() if key.endswith(".divisors")]
    before, after = map(norm_factors, case.pair("smooth"))

    ratios = {key: before[key] / after[key] for key in before if not before[key].equal(after[key])}

    assert ratios
    for key, ratio in ratios.items():
        candidates = (each for each in divisors if each.shape == ratio.shape)
        assert any(torch.allclose(ratio, each, rtol=1e-6, atol=0) for each in candidates), key


@pytest.mark.parametrize("name", MODELS)
def test_smooth_and_best_beat_rounding(case_of, name):
    case = case_of(name)

    outputs = map(case.output, ("rtn", "smooth", "best"))

    _, *results = case.unseen.evaluate(case.source, *outputs, *ONE_THREAD)

    rtn, smooth, best = (result["kl"] for result in results)
    print(f"KL {rtn:.5f} rounded, {smooth:.5f} smoothed, {best:.5f} best")
    assert max(smooth, best) < rtn / 10
