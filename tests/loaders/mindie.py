"""One process for MindIE's loader, which is slow to import and needs transformers 4."""

import json
import os
from pathlib import Path
from subprocess import PIPE, Popen

import torch

from server import LoadError

SCRIPT = Path(__file__).with_name("run_mindie.py")


def environment(checkout, scratch):
    models = checkout / "examples/atb_models"
    return os.environ | {
        "ATB_SPEED_HOME_PATH": str(models),
        "BIND_CPU": "0",
        "HCCL_BUFFSIZE": "200",
        "HF_HUB_OFFLINE": "1",
        "HOME": str(scratch),
        "MINDIE_LLM_HOME_PATH": str(scratch),
        "MINDIE_LOG_TO_FILE": "0",
        "PYTHONPATH": f"{checkout}:{models}",
    }


class MindIE(Popen):
    def __init__(self, checkout, scratch):
        self.result = scratch / "ranks.pt"
        command = [Path(os.environ["MODELSLIM_VENV"], "bin/python"), SCRIPT, self.result]
        env = environment(checkout, scratch)
        super().__init__(command, stdin=PIPE, stdout=PIPE, text=True, env=env)

    def load(self, folder, chip, ranks, has_predictor):
        """For each rank, its graphs and its settings for the rotary embedding."""
        job = {"folder": str(folder), "chip": chip, "ranks": ranks, "has_predictor": has_predictor}
        print(json.dumps(job), file=self.stdin, flush=True)
        reply = self.stdout.readline()
        assert reply, "MindIE's process has ended; is MINDIE_CHECKOUT a checkout of MindIE-LLM 3.0?"
        if error := json.loads(reply):
            raise LoadError(error)
        return torch.load(self.result)
