"""Embedding models and classifiers keep their outputs, and `eval` compares those, as transformers
computes them."""

import json

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from benchmarks.program import requant
from checkpoints import read_config, read_tensors, write_source
from families import FAMILIES, Text, add_outliers, randomize
from formulas import GOALS
from test_smoothing import PLACES, fold

# The class, and the output that is compared.
KINDS = {
    "embedding": (AutoModel, "last_hidden_state"),
    "sequence": (AutoModelForSequenceClassification, "logits"),
    "token": (AutoModelForTokenClassification, "logits"),
}
LOADERS = KINDS | {"causal": (AutoModelForCausalLM, "logits")}
NO, YES, EOS = 1, 4, 9
LETTERS = "abcdefghi"


def write_headless(folder, kind, tied):
    settings = {"tie_word_embeddings": tied, "num_labels": 16, "pad_token_id": 0}
    config = AutoConfig.for_model(**FAMILIES["qwen3"].changed(**settings).config())
    model = LOADERS[kind][0].from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        randomize(name, parameter.data)
        add_outliers(name, parameter.data)
    model.save_pretrained(folder)
    if kind == "embedding":  # As Qwen3-Embedding is released.
        released = read_config(folder) | {"architectures": ["Qwen3ForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(released))
    return folder


def outputs_of(folder, kind, tokens):
    loader, output = LOADERS[kind]
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        return model(tokens, use_cache=False)[output]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_calibration_keeps_the_outputs(tmp_path, kind, tied):
    source = write_headless(tmp_path / "source", kind, tied)
    text = Text(tmp_path / "text.jsonl", [150, 120, 100])
    tokens = torch.cat(Text(tmp_path / "unseen.jsonl", [32] * 8).samples)
    expected, errors = outputs_of(source, kind, tokens), {}

    for method in ("rtn", "smooth", "best"):
        output = tmp_path / method
        requant("quantize", source, output, "--method", method, "--calib", *text.flags)
        assert requant("verify", output)["ok"]
        errors[method] = (outputs_of(output, kind, tokens) - expected).norm() / expected.norm()

    print(errors)
    assert max(errors["smooth"], errors["best"]) < min(0.05, errors["rtn"] / 2)


def test_smoothing_alone_leaves_the_vectors(tmp_path):
    source = write_headless(tmp_path / "source", "embedding", tied=False)
    text = Text(tmp_path / "text.jsonl", [64, 64])
    requant("calibrate", source, tmp_path / "statistics", "--calib", *text.flags)
    statistics, samples = load_file(tmp_path / "statistics"), torch.cat(text.samples)
    model = AutoModel.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    expected = model(samples).last_hidden_state

    for number, layer in enumerate(model.layers):
        for producer, consumers in PLACES.items():
            divisors = statistics[f"layers.{number}.{consumers[0]}.divisors"][GOALS["w8a8"]]
            assert divisors.std() > 0 or "v_proj" in producer
            fold(layer, producer, consumers, divisors)

    assert (model(samples).last_hidden_state - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.parametrize("kind", ["embedding", "sequence"])
def test_rotation_alone_leaves_the_outputs(tmp_path, kind):
    """Some layer must be quantized. That one is all zeros, and so adds no error."""
    source, output = write_headless(tmp_path / "random", kind, tied=False), tmp_path / "output"
    tensors, text = read_tensors(source), Text(tmp_path / "text.jsonl", [64, 64])
    (idle,) = (name for name in tensors if name.endswith("layers.0.mlp.down_proj.weight"))
    tensors[idle].zero_()
    source = write_source(tmp_path / "source", read_config(source), tensors)
    flags = ["--dtype", "fp16", "--skip", r"re:(?!.*layers\.0\.mlp\.down).*_proj"]

    requant("quantize", source, output, "--method", "best", *flags, "--calib", *text.flags)

    expected, actual = (
        outputs_of(each, kind, torch.cat(text.samples)) for each in (source, output)
    )
    assert (actual - expected).norm() < 2e-3 * expected.norm()  # FP16 rounds by up to 5e-4.
    values = idle.replace("mlp.down", "self_attn.v")
    assert not torch.allclose(read_tensors(output)[values].float(), tensors[values].float(), 0.1)


def write_json(path, contents):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(contents))


def write_module(folder, name, config):
    """As sentence-transformers does."""
    modules = [("", "Transformer"), (f"1_{name}", name), ("2_Normalize", "Normalize")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{c}"} for path, c in modules]
    write_json(folder / "modules.json", listed)
    write_json(folder / f"1_{name}/config.json", config)


def write_tokenizer(folder):
    """It ends a text as Qwen3-Embedding's does."""
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(LETTERS)}, []))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", EOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def write_noisy(folder, source, noise):
    tensors = {
        name: (tensor * (1 + noise * torch.randn(tensor.shape))).to(tensor.dtype)
        for name, tensor in read_tensors(source).items()
    }
    return write_source(folder, read_config(source), tensors)


def cosines_between(source, other, samples, pool):
    vectors = [pool(outputs_of(folder, "embedding", samples)) for folder in (source, other)]
    return torch.cosine_similarity(*(each.double() for each in vectors))


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        (None, lambda states: states[:, -1]),
        ({"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False}, lambda s: s[:, -1]),
        ({"pooling_mode_cls_token": True}, lambda states: states[:, 0]),
        ({"pooling_mode": "mean", "include_prompt": True}, lambda states: states.mean(1)),
    ],
    ids=["unsaid", "last", "first", "mean"],
)
def test_eval_compares_vectors(tmp_path, config, pool):
    source = write_headless(tmp_path / "source", "embedding", tied=False)
    noisy, text = (
        write_noisy(tmp_path / "noisy", source, 0.05),
        Text(tmp_path / "a.jsonl", [24] * 5),
    )
    if config:
        write_module(source, "Pooling", config)
    expected = 1 - cosines_between(source, noisy, torch.cat(text.samples), pool)

    same, other = text.evaluate(source, noisy)

    assert (same["cosine"], same["verdict"], same["kl"]) == (pytest.approx(1), "excellent", None)
    assert 1 - other["cosine"] == pytest.approx(expected.mean().item(), rel=1e-2)
    assert 1 - other["least_cosine"] == pytest.approx(expected.max().item(), rel=1e-2)


def test_a_cut_text_still_ends_in_the_pooled_token(tmp_path):
    source = write_headless(tmp_path / "source", "embedding", tied=True)
    noisy, tokenizer = write_noisy(tmp_path / "noisy", source, 0.05), write_tokenizer(source)
    write_json(tmp_path / "text.json", [LETTERS * 3])
    tokenizer.enable_truncation(12)
    samples = torch.tensor([tokenizer.encode(LETTERS * 3).ids])
    expected = 1 - cosines_between(source, noisy, samples, lambda states: states[:, -1]).item()

    result = requant("eval", source, noisy, "--text", tmp_path / "text.json", "--seq-len", "12")

    assert 1 - result["models"][1]["cosine"] == pytest.approx(expected, rel=1e-2)


def change_config(folder, **settings):
    write_json(folder / "config.json", read_config(folder) | settings)


def name_label_tokens(folder, **settings):
    """As vLLM takes Qwen3-Reranker."""
    write_tokenizer(folder)
    change_config(folder, classifier_from_token=[LETTERS[NO], LETTERS[YES]], **settings)


def margin(logits):
    return logits[:, -1, YES] - logits[:, -1, NO]


RERANKER = {"architectures": ["Qwen3ForSequenceClassification"], "is_original_qwen3_reranker": True}
SCORERS = {
    "sequence": ("sequence", lambda _: None, lambda logits: logits),
    "token": ("token", lambda _: None, lambda logits: logits),
    "labels": ("causal", name_label_tokens, lambda logits: logits[:, -1, [NO, YES]]),
    "yes-or-no": ("causal", lambda folder: name_label_tokens(folder, **RERANKER), margin),
    "logit-score": (
        "causal",
        lambda f: write_module(f, "LogitScore", {"true_token_id": YES, "false_token_id": NO}),
        margin,
    ),
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", SCORERS)
def test_eval_compares_scores(tmp_path, name, tied):
    kind, describe, score = SCORERS[name]
    source = write_headless(tmp_path / "source", kind, tied)
    noisy, text = (
        write_noisy(tmp_path / "noisy", source, 0.05),
        Text(tmp_path / "a.jsonl", [24] * 5),
    )
    before, after = (score(outputs_of(f, kind, torch.cat(text.samples))) for f in (source, noisy))
    describe(source)

    same, other = text.evaluate(source, noisy)

    assert (same["score_error"], same["verdict"]) == (0, "excellent")
    expected = (after - before).square().mean().sqrt().item()
    assert other["score_error"] == pytest.approx(expected, rel=1e-2)


def test_verdicts_follow_the_cosine_of_quantized_and_damaged_models(tmp_path):
    source = write_headless(tmp_path / "source", "embedding", tied=False)
    text, folders = Text(tmp_path / "text.jsonl", [64] * 32), {}
    for method in ("smooth", "rtn"):
        folders[method] = tmp_path / method
        requant("quantize", source, folders[method], "--method", method, "--calib", *text.flags)
    folders["damaged"] = write_noisy(tmp_path / "damaged", source, 1)
    samples = torch.cat(text.samples)

    _, smooth, rtn, damaged = text.evaluate(source, *folders.values())

    for result, folder in zip((smooth, rtn), folders.values(), strict=False):
        expected = 1 - cosines_between(source, folder, samples, lambda states: states[:, -1])
        assert 1 - result["cosine"] == pytest.approx(expected.mean().item(), rel=0.25)
    assert smooth["cosine"] > rtn["cosine"]
    assert (smooth["verdict"], damaged["verdict"]) == ("excellent", "broken")


def test_eval_refuses_what_it_cannot_compare(tmp_path):
    vectors = write_headless(tmp_path / "vectors", "embedding", tied=False)
    scores = write_headless(tmp_path / "scores", "sequence", tied=False)
    text = Text(tmp_path / "text.jsonl", [8])

    with pytest.raises(RuntimeError, match="vectors: does not give the same kind"):
        text.evaluate(scores, vectors)
    for config in {"pooling_mode": "max"}, {"pooling_mode": "cls", "pooling_mode_max_tokens": True}:
        write_module(vectors, "Pooling", config)
        with pytest.raises(RuntimeError, match=r"config\.json: its pooling mode is not"):
            text.evaluate(vectors)
