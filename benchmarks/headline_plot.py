"""Draws the README's table of speeds as docs/speed.png. It measures nothing."""

import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
ROW = re.compile(r"^\| (.+) \| ([\d,.]+)( ms)? \| ([\d,.]+)(?: ms)? \| (.+) \|$", re.MULTILINE)


def ratios() -> dict[str, float]:
    found = {}
    for workload, ours, is_time, theirs, peer in ROW.findall((ROOT / "README.md").read_text()):
        ratio = float(ours.replace(",", "")) / float(theirs.replace(",", ""))
        found[f"{workload}\nagainst {peer}"] = 1 / ratio if is_time else ratio
    return found


def main() -> None:
    found = ratios()
    figure = Figure(figsize=(8, 3.9), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(found), list(found.values()), 0.6, color="#2b6cb0"), fmt="%.2fx", padding=3)
    axes.axvline(1, color="#dd6b20", label="the peer")
    axes.set(xlabel="Halfstep's speed over the peer's, on one H100", xlim=(0, max(found.values()) * 1.1))
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/speed.png", dpi=110)


if __name__ == "__main__":
    main()
