"""The records of expert load as heat maps, with a row for each mixture."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from halfstep.runs.charts import Floats
from halfstep.runs.heat_maps import Band, bands_of, colored, png
from halfstep.runs.metrics import Record

COLORS = ("#1d4ed8", "#93b8f5", "#f4f4f0", "#f6ad6b", "#b91c1c")  # from starved, through even, to crowded
IDLE = "#0f172a"
REACH = 8  # the scale is logarithmic, from 1 / REACH of an even share to REACH times one


@dataclass(frozen=True)
class LoadMaps:
    first_step: int
    last_step: int
    experts: int
    bands: list[Band]
    images: list[list[str]]  # for each band: every expert at the last step; the busiest and the idlest, by step
    busiest: str


def draw_load_maps(records: Iterable[Record]) -> LoadMaps | None:
    if not (kept := [record for record in records if record["layers"]]):
        return None
    names = list(kept[-1]["layers"])
    experts = max(len(tokens) for record in kept for tokens in record["layers"].values())
    loads_LSE = np.full((len(names), len(kept), experts), np.nan)  # in even shares
    for layer, column in np.ndindex(loads_LSE.shape[:2]):
        tokens = np.array(kept[column]["layers"].get(names[layer], []), float)
        loads_LSE[layer, column, : len(tokens)] = tokens * len(tokens) / max(tokens.sum(), 1)
    last_LE, bands = loads_LSE[:, -1], bands_of(names)
    maps = [_pixels(grid) for grid in (last_LE, np.fmax.reduce(loads_LSE, 2), np.fmin.reduce(loads_LSE, 2))]
    layer, expert = divmod(int(np.nanargmax(last_LE)), experts)
    busiest = f"expert {expert} of {names[layer]}, with {last_LE[layer, expert]:.2f} times an even share"
    images = [[png(pixels[band.rows]) for pixels in maps] for band in bands]
    return LoadMaps(kept[0]["step"], kept[-1]["step"], experts, bands, images, busiest)


def _pixels(loads: Floats) -> Floats:
    pixels = colored(loads, (np.emath.logn(REACH, loads.clip(1 / REACH, REACH)) + 1) / 2, COLORS)
    pixels[loads == 0] = list(bytes.fromhex(IDLE[1:]))
    return pixels
