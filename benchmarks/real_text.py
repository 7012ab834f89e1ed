"""Trains `small` on real text in BF16 and with each recipe, and compares the validation losses.

python benchmarks/real_text.py FOLDER data.train=TEXT data.tokenizer=TOKENIZER [key=value ...] [--only RUN ...]

Each run has a folder in FOLDER, and one that is complete is not repeated. The recipes share the seed, and so the
initial weights and the data order, of the first BF16 run. `reference` repeats its first 20 steps in plain PyTorch.
The `moe` runs train `small-moe` for 400 steps: in BF16 and in FP8, and with each optimizer at three rates.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import halfstep
from halfstep.spec.precision import RECIPES

# The optimizer is that of `pretrain`. Its warm-up is spelt out, so that the short run has the same rates.
SETTINGS = "model.source=small data.seq_len=2048 train.global_batch=8 train.micro_batch=8 train.steps=1280"
SETTINGS += " optim.warmup_steps=64 train.eval_every=160 train.cuda_graph=true checkpoint.every=0"
SEEDS = {f"bf16-{seed}": [f"run.seed={seed}"] for seed in range(3)}
RUNS = SEEDS | {name: [f"precision.recipe={name}"] for name in RECIPES}
OPT_INS = {f"fp8-{key}": ["precision.recipe=fp8-current", f"precision.{key}=true"] for key in ("head", "attention")}
RUNS |= OPT_INS
RUNS["reference"] = ["run.kernels=reference", "train.steps=20", "train.eval_every=0", "train.micro_batch=2"]
RUNS["reference"] += ["train.cuda_graph=false"]
MOE = ["model.source=small-moe", "train.steps=400", "train.eval_every=100"]
MIXTURES = {"moe": MOE, "moe-fp8": [*MOE, "precision.recipe=fp8-current"]}
MIXTURES["moe-muon"] = [*MOE, "optim.name=muon"]
for rate in ("1e-3", "3e-3"):
    MIXTURES |= {f"{name}-{rate}": [*MIXTURES[name], f"optim.lr={rate}"] for name in ("moe", "moe-muon")}


def records(folder: Path) -> list[dict[str, Any]]:
    """Empty for a run that is not complete."""
    summary = folder / "summary.json"
    if not summary.exists() or json.loads(summary.read_text())["status"] != "complete":
        return []
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def plot(curves: dict[str, dict[int, float]], out: Path) -> None:
    from matplotlib.figure import Figure

    base = curves["bf16-0"]
    steps = list(base)
    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for axes, value in ((losses, lambda loss, _: loss), (gaps, lambda loss, step: 100 * (loss / base[step] - 1))):
        lines = {name: [value(curve[step], step) for step in steps] for name, curve in curves.items()}
        seeds = list(zip(*(line for name, line in lines.items() if name in SEEDS), strict=True))
        band = [min(each) for each in seeds], [max(each) for each in seeds]
        axes.plot(steps, lines["bf16-0"], color="black", linewidth=1.3, label="BF16")
        if len(seeds[0]) > 1:
            axes.fill_between(steps, *band, color="#9ca3af", alpha=0.5, label=f"BF16, {len(seeds[0])} seeds")
        for name in (name for name in (*RECIPES, *OPT_INS) if name in lines):
            axes.plot(steps, lines[name], "--" if name.endswith("fp4") else "-", linewidth=1.3, label=name)
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    losses.set_title("Validation loss")
    gaps.set_title("Above BF16 with seed 0, %")
    losses.legend(frameon=False)
    figure.savefig(out, dpi=110)


def report(folder: Path) -> None:
    runs = {name: found for name in RUNS if (found := records(folder / name))}
    if "bf16-0" not in runs:
        return
    if plain := runs.pop("reference", None):
        gap = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in zip(runs["bf16-0"], plain, strict=False))
        print(f"The first {len(plain)} losses are within {gap:.1e} of the reference path's.")
    curves = {name: {r["step"]: r["valid_loss"] for r in run if "valid_loss" in r} for name, run in runs.items()}
    last = max(curves["bf16-0"])
    print("| Run | Tokens | Validation loss | Above BF16 |\n|---|---|---|---|")
    for name, curve in curves.items():
        tokens = sum(record["tokens"] for record in runs[name])
        print(f"| {name} | {tokens:,} | {curve[last]:.4f} | {curve[last] / curves['bf16-0'][last] - 1:+.2%} |")
    plot(curves, folder / "convergence.png")


def report_mixtures(folder: Path) -> None:
    """Load is that of the second half of a run."""
    print("\n| Run | Validation losses | Most idle experts in a step | Busiest over mean |\n|---|---|---|---|")
    for name in MIXTURES:
        if run := records(folder / name):
            losses = ", ".join(f"{record['valid_loss']:.3f}" for record in run if "valid_loss" in record)
            late = run[len(run) // 2 :]
            imbalance = statistics.median(record["expert_imbalance"] for record in late)
            print(f"| {name} | {losses} | {max(record['idle_experts'] for record in late)} | {imbalance:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", nargs="*", choices=RUNS | MIXTURES, default=list(RUNS | MIXTURES))
    options = parser.parse_args()
    for chosen in options.only:
        if not records(home := options.folder / chosen):
            overrides = [*SETTINGS.split(), *options.overrides, *(RUNS | MIXTURES)[chosen], f"run.dir={home}"]
            halfstep.train(halfstep.load_config("pretrain", overrides))
    report(options.folder)
    report_mixtures(options.folder)
