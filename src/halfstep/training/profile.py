"""Profiles one step into a Chrome trace and a table of where its time went."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from halfstep.runs.folder import write_atomically, writing
from halfstep.runs.progress import say


@contextmanager
def profiled(folder: Path, step: int, device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize()  # so that the trace holds this step alone
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu], acc_events=True) as profiler:
        yield
        if on_gpu:
            torch.cuda.synchronize()
    rows = [
        (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    ]
    lines = [f"{micros / 1000:10.2f} {count:7} {name}" for micros, count, name in sorted(rows, reverse=True)]
    total = f"{sum(row[0] for row in rows) / 1000:10.2f} {sum(row[1] for row in rows):7} all"
    with writing(folder):
        folder.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"step-{step}.trace.json"))
    write_atomically(folder / f"step-{step}.txt", "\n".join([f"{'ms':>10} {'calls':>7} name", total, *lines, ""]))
    say(f"The profile of step {step} is in {folder}.")
