"""Trains `small` on real text on the tuned path, and holds its first 20 losses against the reference path's.

python benchmarks/real_text.py data.train=TEXT data.tokenizer=TOKENIZER [key=value ...]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import halfstep

# Warm-up outlasts the short runs, so that all runs have the same rates on the steps that are compared.
SETTINGS = "model.source=small data.seq_len=2048 train.global_batch=32 train.micro_batch=16 optim.lr=1e-3"
SETTINGS += " optim.warmup_steps=40 train.steps=320 train.eval_every=40 checkpoint.every=0"


def run(*overrides: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as folder:
        config = halfstep.load_config("pretrain", [*SETTINGS.split(), *sys.argv[1:], *overrides, f"run.dir={folder}"])
        summary = halfstep.train(config)
        return summary, [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


if __name__ == "__main__":
    summary, tuned = run()
    _, plain = run("run.kernels=reference", "train.steps=20", "train.eval_every=0", "train.micro_batch=2")
    result = {
        "tokens": sum(record["tokens"] for record in tuned),
        "tokens_per_s": summary["tokens_per_s"],
        "valid_loss": {record["step"]: round(record["valid_loss"], 3) for record in tuned if "valid_loss" in record},
        "largest_loss_gap": max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in zip(tuned, plain, strict=False)),
        "backends": summary["backends"],
    }
    print(json.dumps(result))
