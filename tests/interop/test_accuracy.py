"""The README's accuracy, on SmolLM2-135M-Instruct: `smooth` is level with msModelSlim's recipe, and
`best` is well ahead. This is `scripts/bench accuracy` with a shorter calibration."""

import sys
from argparse import Namespace

import pytest

from benchmarks.accuracy import MODELS, measuring_windows
from benchmarks.judge import Judge, digest, mean_kl
from benchmarks.models import download, load_tokenizer
from benchmarks.program import requant
from benchmarks.recipes import ALL_INT8, w4a16

# msModelSlim 26.1.0's KL for both languages, in nats. To measure it again, as you must if the
# built-in text changes: scripts/bench accuracy --models 135M --recipes modelslim
PEER_KL = 0.0106
PEER_WINDOWS = "d2475464ae1d0331"  # The digest of the tokens that it was measured on.
SAMPLES = 8
# Our KL over the peer's. It is about 0.91, and from 0.62 to 0.70: another processor rounds
# differently by chance, which can move one Chinese window by a quarter.
MOST = {"smooth": 1.05, "best": 0.78}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    source = download(MODELS["135M"])
    built_in = Namespace(english=None, chinese=None, tiny=False, windows=6)
    windows = measuring_windows(load_tokenizer(source), built_in)
    assert digest(windows) == PEER_WINDOWS
    return Judge(source, windows, tmp_path_factory.mktemp("verdicts"))


@pytest.mark.parametrize("method", MOST)
def test_kl_beside_modelslim(tmp_path, judge, method, capsys):
    output = tmp_path / "output"
    requant(
        "quantize", judge.source, output, "--method", method, "--samples", str(SAMPLES), *ALL_INT8
    )

    verdict = judge.verdict_on(output)

    ratio = mean_kl(verdict["windows"]) / PEER_KL
    with capsys.disabled():
        print(f"\n--method {method} has {ratio:.2f} of msModelSlim's KL", file=sys.stderr)
    assert verdict["projections"].keys() == {"dynamic"}  # None is spared, as none of the peer's is.
    assert 0 < ratio < MOST[method]


def test_smoothing_helps_four_bits(tmp_path, judge):
    """It has 0.61 of rounding's KL; but 0.75 if the scales clip the columns that it enlarged."""
    flags = w4a16("").flags
    requant("quantize", judge.source, tmp_path / "rtn", *flags, "--method", "rtn")
    requant("quantize", judge.source, tmp_path / "smooth", *flags, "--samples", "4")

    _, rounded, smoothed = requant(
        "eval", judge.source, tmp_path / "rtn", tmp_path / "smooth", "--samples", "2"
    )["models"]

    assert 0 < smoothed["kl"] < 0.69 * rounded["kl"]
