"""`halfstep plan`: a run's memory and speed on some GPUs, or the layouts that fit them."""

import json
from pathlib import Path
from typing import Any

from halfstep.errors import InputError
from halfstep.runs.layout import layout_of
from halfstep.runs.plan.projection import Planner, Projection
from halfstep.runs.plan.rates import UNFITTED_BYTES, UNFITTED_FLOPS
from halfstep.runs.plan.search import overrides_for, search, with_micro_batch
from halfstep.runs.progress import say, say_on_stderr
from halfstep.runs.resolve import Resolved, resolve
from halfstep.spec.config import Config, ParallelConfig
from halfstep.spec.counts import training_flops
from halfstep.spec.gpus import GPUS, MEASURED, Gpu, find_gpu, multiplies
from halfstep.spec.layouts import changed, fewest_ranks
from halfstep.spec.primus.translate import Imported
from halfstep.spec.recipe import load_with_origins
from halfstep.spec.settings import COMMAND_LINE
from halfstep.tools.job import split_recipe

_GIB, _SHOWN = 2**30, 10
_PARTS = {
    "copies": "copies for the GEMMs",
    "gathered": "gathered by FSDP",
    "gemms": "GEMMs",
    "host": "waiting for the host",
    "communication": "collectives, not hidden",
}


def plan(
    words: list[str], name: str | None, gpus: int | None, searches: bool, file: Path | None, as_json: bool
) -> None:
    imports: list[Imported] = []
    config, origins = load_with_origins(*split_recipe(words), imports)
    for warning in (warning for imported in imports for warning in imported.warnings):
        say_on_stderr(f"warning: {warning}")
    gpu = find_gpu(name) if name is not None else None
    if file is not None:
        from halfstep.tools.calibrate import calibrate

        gpu = calibrate(file, gpu)
    if gpu is None:
        raise InputError(f"Name a GPU with --gpu: {', '.join(GPUS)} or a hardware file.")
    world, (mock, steps, notes) = gpus or fewest_ranks(config.parallel), _without_data(config)
    result: dict[str, Any] = {"gpu": gpu.name, "gpus": world}
    # Only one H100 has been held against measurements.
    chip = {"name", "arch", "bf16_tflops", "memory_tb_s"}
    result["projection"] = world > 1 or gpu.model_dump(include=chip) != MEASURED.model_dump(include=chip)
    if config.backend == "jax":
        result |= {"projection": True, "rates_of": "torch"}
        notes.append(
            "Only the state's size holds for backend=jax: XLA fuses and keeps other things, so time and activations "
            "will differ. `halfstep bench` measures them."
        )
    if searches:
        alone = changed(mock.model_copy(update={"parallel": ParallelConfig()}), {"train.micro_batch": None})
        run, pinned = resolve(alone), {key for key, origin in origins.items() if origin == COMMAND_LINE}
        if not (choices := search(run, mock, gpu, world, pinned)):
            raise InputError(
                f"No layout of {world:,} x {gpu.name} both fits and shares out train.global_batch "
                f"({config.train.global_batch}). Raise --gpus or that batch, or give fewer overrides."
            )
        resolve(changed(mock, choices[0].changes), world)  # some keys suit one process only
        layouts = [
            {"overrides": overrides_for(one, mock), **_figures(run, gpu, world, one.projection, steps)}
            for one in choices
        ]
        result |= layouts[0] | {"layouts": layouts}
    else:
        run = resolve(mock, world)
        run = with_micro_batch(run, gpu) if config.train.micro_batch == "auto" else run
        projection = Planner(run, gpu).project(run.config, run.grid, run.micro_batch)
        result |= _figures(run, gpu, world, projection, steps) | {"layout": layout_of(run)}
    if (recipe := config.precision.as_recipe()) and not config.lora.rank:
        emulated = not multiplies(gpu.arch, recipe.operands().weight.scaling)
        notes += [f"{recipe.name} is emulated on this GPU, and slower than BF16."] * emulated
    if result["unfitted_kernels"]:
        notes.append(
            f"Some of this model's kernels have no fitted rate. They are assumed to reach {UNFITTED_FLOPS:.0%} of the "
            f"GPU's peak FLOP/s or {UNFITTED_BYTES:.0%} of its bandwidth, so the speed is rough."
        )
    result["notes"] = notes + [f"{file} now holds this GPU's rates; use it with --gpu {file}."] * (file is not None)
    say(json.dumps(result) if as_json else "\n".join(_describe(result, run.config)))


def _without_data(config: Config) -> tuple[Config, int | None, list[str]]:
    """The same steps on mock data; their number, if the data has no say in it; and what the reader should know."""
    train, notes = config.train, []
    if train.task == "sft":
        notes.append(
            f"The data is not read, so a step counts as {train.global_batch} full rows of {config.data.seq_len} "
            "tokens, all supervised. `halfstep data prepare` shows the sizes that the run will take."
        )
    if config.run.device == "cpu":
        notes.append("run.device=cpu is not used: the plan is for the GPU.")
    known = not train.epochs and (train.task != "sft" or "steps" in train.model_fields_set)
    changes = {"data.mock": True, "data.train": (), "data.valid": (), "train.task": "pretrain", "train.epochs": None}
    return changed(config, changes | {"run.device": "cuda"}), train.steps if known else None, notes


def _figures(run: Resolved, gpu: Gpu, world: int, projection: Projection, steps: int | None) -> dict[str, Any]:
    config, seconds = run.config, projection.step
    rows, length = config.train.global_batch, config.data.seq_len
    flops = rows * training_flops(run.model.spec, [length], frozen=bool(config.lora.rank))
    return {
        "memory_gib": projection.peak / _GIB,
        "tokens_per_s": rows * length / seconds / world,
        "unfitted_kernels": projection.unfitted,
        "fits": projection.fits,
        "usable_gib": projection.capacity / _GIB,
        "step_s": seconds,
        "mfu": flops / seconds / world / (gpu.bf16_tflops * 1e12),
        "days": None if steps is None else steps * seconds / 86400,
        "memory_gib_by_part": [{part: size / _GIB for part, size in rank.items()} for rank in projection.memory],
        "step_s_by_part": {part: time for part, time in sorted(projection.seconds.items()) if time},
    }


def _describe(result: dict[str, Any], config: Config) -> list[str]:
    step = f"{config.train.global_batch:,} x {config.data.seq_len:,}"
    mark = "a projection, never held against this hardware" if result["projection"] else "an estimate"
    mark = "the figures of backend=torch, as there are none for JAX" if "rates_of" in result else mark
    if result["unfitted_kernels"]:
        mark += ", with a speed estimated from unfitted kernels" if result["projection"] else " from unfitted kernels"
    lines = [
        f"{result['gpus']:,} x {result['gpu']}, {step} tokens a step: {mark}.",
        "",
    ]
    lines += _ranking(result["layouts"]) if "layouts" in result else _parts(result, config)
    return lines + [f"note: {note}" for note in result["notes"]]


def _ranking(layouts: list[dict[str, Any]]) -> list[str]:
    lines = [f"{'tokens/s/GPU':>12} {'GiB':>6} {'days':>8}  overrides"]
    for one in layouts[:_SHOWN]:
        days = "?" if one["days"] is None else f"{one['days']:,.2f}"
        lines.append(f"{one['tokens_per_s']:>12,.0f} {one['memory_gib']:>6.1f} {days:>8}  {' '.join(one['overrides'])}")
    return lines + [f"{len(layouts) - _SHOWN:,} slower layouts fit too; --json lists them."] * (len(layouts) > _SHOWN)


def _parts(result: dict[str, Any], config: Config) -> list[str]:
    def row(part: str, values: list[float], digits: int) -> str:
        return f"  {_PARTS.get(part, part.replace('_', ' ')):<24}" + "".join(f"{one:>9,.{digits}f}" for one in values)

    ranks, seconds, rows = result["memory_gib_by_part"], result["step_s_by_part"], result["layout"]["micro_batch"]
    lines = [f"GiB on {'each pipeline rank' if len(ranks) > 1 else 'a rank'}, with train.micro_batch={rows}"]
    lines += [row(part, sizes, 1) for part in ranks[0] if any(sizes := [rank[part] for rank in ranks])]
    lines += [row("peak", [sum(rank.values()) for rank in ranks], 1), "", "Milliseconds of a step"]
    lines += [row(part, [1000 * seconds[part]], 0) for part in sorted(seconds, key=seconds.get, reverse=True)]
    lines += [row("all", [1000 * result["step_s"]], 0), ""]
    speed = f"{result['tokens_per_s']:,.0f} tokens/s for each GPU, at an MFU of {result['mfu']:.0%}."
    if (days := result["days"]) is not None:
        value, unit = (
            (days, "days") if days >= 1 else (days * 24, "hours") if days * 24 >= 1 else (days * 1440, "minutes")
        )
        speed += f" train.steps={config.train.steps} takes {value:,.1f} {unit}."
    verdict = "It fits" if result["fits"] else "It does not fit (--search finds what does)"
    return [*lines, speed, f"{verdict}: {result['memory_gib']:,.1f} of a usable {result['usable_gib']:,.1f} GiB."]
