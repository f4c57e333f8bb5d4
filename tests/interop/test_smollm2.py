"""A trained model, SmolLM2-135M-Instruct, evaluated, converted and quantized end to end."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from benchmarks.block_fp8 import to_block_fp8
from benchmarks.models import SIDE_FILES, download
from benchmarks.program import requant
from benchmarks.shapes import BLOCK, BLOCK_FP8
from checkpoints import DTYPES, assert_same_bytes, cast, read_config, read_tensors, write_source
from families import perplexity
from formulas import SCHEMES, dequantize
from loading import load_model, logits_of
from peer_rounding import write_rounded

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Model-written English and Chinese prose, about 3,000 tokens, that nothing is calibrated on.
HELD_OUT = Path(__file__).with_name("held_out.txt")
WINDOW = 512
# Two equally good roundings differ by chance: on this text the standard error of the difference
# between their KLs is 2%, and its sign changes from window to window.
KL_NOISE = 0.05


@pytest.fixture(scope="module")
def original():
    """The BF16 release, as links into the Hugging Face cache."""
    return download(MODEL)


@pytest.fixture(scope="module")
def fp8_source(original, tmp_path_factory):
    """Its hidden size is 576, so every projection has ragged blocks."""
    tensors = {}
    for name, tensor in read_tensors(original).items():
        tensors |= to_block_fp8(name, tensor) if name.endswith("_proj.weight") else {name: tensor}
    config = read_config(original) | {"quantization_config": BLOCK_FP8}
    folder = write_source(tmp_path_factory.mktemp("fp8"), config, tensors)
    for name in SIDE_FILES:
        shutil.copyfile(original / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def decoded(fp8_source):
    tensors = read_tensors(fp8_source)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = dequantize(tensors[name], tensors.pop(f"{name}_scale_inv"), (BLOCK, BLOCK))
    return tensors


def assert_answers_sensibly(folder):
    """Returns the model."""
    model, tokenizer = load_model(folder, dtype="auto"), AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=8, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])
    assert answer.startswith("The capital of France is Paris")
    return model


@pytest.mark.parametrize("dtype", DTYPES)
def test_convert(tmp_path, fp8_source, decoded, dtype):
    output = tmp_path / "output"

    requant("convert", fp8_source, output, "--dtype", dtype)

    assert_same_bytes(read_tensors(output), cast(decoded, DTYPES[dtype]))
    assert assert_answers_sensibly(output).dtype == DTYPES[dtype]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantize(tmp_path, fp8_source, scheme):
    requant("quantize", fp8_source, tmp_path / "output", "--method", "rtn", "--scheme", scheme)

    assert_answers_sensibly(tmp_path / "output")


def test_perplexity(original):
    tokenizer = Tokenizer.from_file(str(original / "tokenizer.json"))
    ids = tokenizer.encode(HELD_OUT.read_text("utf-8")).ids
    expected = perplexity(load_model(original), torch.tensor([ids[:192]]).split(96, dim=1))

    result = requant("eval", original, "--text", HELD_OUT, "--samples", "2", "--seq-len", "96")

    print(f"perplexity {result['models'][0]['perplexity']:.5f} for {expected:.5f}")
    assert result["tokens"] == 192
    assert result["models"][0]["perplexity"] == pytest.approx(expected, rel=1e-3)


def mean_kl(source, others):
    """Nats per token from the source, for each of the other folders, all run in F32."""
    text = HELD_OUT.read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids
    reference, models = load_model(source), [load_model(folder) for folder in others]
    sums = torch.zeros(len(others))
    for window in tokens.split(WINDOW, dim=1):
        expected = logits_of(reference, window).log_softmax(-1)
        for number, model in enumerate(models):
            actual = logits_of(model, window).log_softmax(-1)
            sums[number] += (expected.exp() * (expected - actual)).sum()
    return (sums / tokens.numel()).tolist()


def test_w8a8_is_no_worse_than_llmcompressor(tmp_path, original, capsys):
    requant("quantize", original, tmp_path / "ours", "--method", "rtn", "--scheme", "w8a8")
    # Loaded as F32, which the peer rounds more finely than BF16.
    write_rounded(load_model(original), tmp_path / "peer", scheme="W8A8")

    ours, peer = mean_kl(original, [tmp_path / "ours", tmp_path / "peer"])

    with capsys.disabled():
        print(
            f"\nW8A8 KL from the source: requant {ours:.4f}, llm-compressor {peer:.4f}",
            file=sys.stderr,
        )
    assert 0 < ours <= peer * (1 + KL_NOISE)
