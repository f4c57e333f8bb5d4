"""Runs msModelSlim, in its own environment: run_modelslim.py JOBS SAMPLES

JOBS is a JSON list of {source, output, writer, scheme}. The writers are `new` (the command line),
and the classic Calibrator saving as `classic` (ascendV1) or `legacy`.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from msmodelslim.cli.__main__ import main as command_line
from msmodelslim.pytorch.llm_ptq.llm_ptq_tools import Calibrator, QuantConfig
from transformers import AutoModelForCausalLM

INT8 = {"dtype": "int8", "symmetric": True, "method": "minmax"}
INPUTS = {
    "w8a8": INT8 | {"scope": "per_token"},
    "w8a8-static": INT8 | {"scope": "per_tensor", "symmetric": False},
    "w8a16": {"dtype": "float", "symmetric": True, "method": "none", "scope": "per_tensor"},
}
QUANTIZE = {"w8a8": "w8a8_dynamic", "w8a8-static": "w8a8", "w8a16": "w8a16"}


def rounding_step(scheme, pattern):
    return {
        "type": "linear_quant",
        "qconfig": {"act": INPUTS[scheme], "weight": INT8 | {"scope": "per_channel"}},
        "include": [pattern],
        "exclude": ["*.mlp.gate"],
    }


def rounding_steps(scheme):
    if scheme == "mixed":
        return [rounding_step("w8a8-static", "*.self_attn.*"), rounding_step("w8a8", "*.mlp.*")]
    return [rounding_step(scheme, "*")]


def write_new(source, output, scheme, samples):
    dataset, recipe = output.with_suffix(".json"), output.with_suffix(".yaml")
    dataset.write_text(json.dumps([" ".join(map(str, ids)) for ids in samples]))
    steps = {
        "process": rounding_steps(scheme),
        "dataset": str(dataset),
        "save": [{"type": "ascendv1_saver"}],
    }
    recipe.write_text(json.dumps({"apiversion": "modelslim_v1", "spec": steps}))
    arguments = ["msmodelslim", "quant", "--device", "cpu", "--model_type", "default"]
    arguments += ["--model_path", source, "--save_path", output, "--config_path", recipe]
    with patch.object(sys, "argv", list(map(str, arguments))):
        command_line()


def write_classic(source, output, scheme, samples, is_legacy):
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    settings = {
        "w_bit": 8,
        "a_bit": 16 if scheme == "w8a16" else 8,
        "dev_type": "cpu",
        "mm_tensor": False,
        "is_dynamic": scheme == "w8a8",
    }
    batches = [[torch.tensor([ids])] for ids in samples]
    calibrator = Calibrator(model, QuantConfig(**settings), calib_data=batches)
    calibrator.run()
    calibrator.save(str(output), save_type=["safe_tensor" if is_legacy else "ascendV1"])

    # The rest is the calling script's work, here as in msModelSlim's examples.
    for path in source.glob("*.json"):
        shutil.copyfile(path, output / path.name)
    if is_legacy:
        config = json.loads((source / "config.json").read_text())
        unused = {"group_size": 0, "kv_quant_type": None, "fa_quant_type": None}
        config |= {"quantize": QUANTIZE[scheme], "quantization_config": settings | unused}
        (output / "config.json").write_text(json.dumps(config))
    for path in output.iterdir():
        path.chmod(0o600)


def main(jobs, samples):
    for job in jobs:
        os.chdir(Path(job["output"]).parent)  # The Calibrator leaves a file in the current folder.
        arguments = Path(job["source"]), Path(job["output"]), job["scheme"], samples
        if job["writer"] == "new":
            write_new(*arguments)
        else:
            write_classic(*arguments, is_legacy=job["writer"] == "legacy")


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
