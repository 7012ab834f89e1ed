import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from halfstep.errors import InputError
from halfstep.runs.charts import Curve, downsample, draw_chart
from halfstep.runs.folder import RunFolder
from halfstep.runs.report import write_report
from halfstep.spec.recipe import load_config

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


class Page(HTMLParser):
    def __init__(self, runs, out):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        write_report(runs, out)
        self.source = out.read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text.strip())

    def values(self, *names):
        return [value for name, value in self.attributes if name in names]


def make_run(path, records, summary=None):
    folder = RunFolder(path)
    with folder.lock():
        folder.write_config(load_config("quickstart", ["data.train=<script>.txt"]))
        folder.metrics_file.write_text("".join(json.dumps(record) + "\n" for record in records))
        if summary is not None:
            folder.write_summary(summary)
    return folder


def record(step, **changes):
    return {"step": step, "loss": 5 / step, "grad_norm": 1.0, "lr": 1e-3, "tokens": 100, "tokens_per_s": 900} | changes


def test_a_finished_run_is_one_self_contained_page(tmp_path):
    records = [record(1), record(2, loss=None, grad_norm=None, skipped=True), record(3, valid_loss=1.75, mfu=0.412)]
    summary = {
        "status": "complete",
        "tokens_per_s": 12345.0,
        "peak_memory_gib": 3.5,
        "backends": {"attention": ["cudnn", "flash"]},
        "fallbacks": {"rope": ["odd <head> size"]},
        "notes": ["<script>resumed</script>"],
        "manifest": {"torch": "2.13"},
    }
    page = Page([make_run(tmp_path / "run", records, summary)], tmp_path / "new" / "report.html")
    figures = {"complete", "300", "1.6667", "1.7500", "12,345", "41.2%", "3.50 GiB"}
    assert figures | {"cudnn, flash", "odd <head> size", "<script>resumed</script>", "2.13"} <= set(page.texts)
    assert any('train: "<script>.txt"' in text for text in page.texts)
    assert page.tags.count("svg") == 4 and "script" not in page.tags and "://" not in page.source
    ids = page.values("id")
    assert len(ids) == len(set(ids)) and sum("skipped" in name for name in ids) == 4
    links = page.values("href", "xlink:href", "src") + re.findall(r"url\((.*?)\)", page.source)
    assert links and set(links) <= {f"#{name}" for name in ids}


def test_runs_are_overlaid_under_names_that_stay_text(tmp_path):
    names = ["_low", "$a^{$", "<b>&"]
    runs = [make_run(tmp_path / name / "run", [record(1), record(2)]) for name in names]
    page = Page(runs, tmp_path / "report.html")
    assert [page.texts.count(f"{name}/run") for name in names] == [3, 3, 3]  # table, legend and details
    colors = set(re.findall(r'class="swatch" style="background: (#\w+)', page.source))
    assert len(colors) == 3 and all(page.source.count(f"stroke: {color}") == 4 for color in colors)


@pytest.mark.parametrize(
    ("records", "charts"),
    [
        ([], 0),
        ([record(1, lr=0)], 4),
        ([record(1, loss=None, grad_norm=None, skipped=True)], 2),
        ([record(1, loss=3e38, grad_norm=0), record(2, loss=1e-9, grad_norm=3e38)], 4),
    ],
)
def test_a_run_that_is_still_going(tmp_path, records, charts):
    folder = make_run(tmp_path / "run", records)
    with folder.metrics_file.open("a") as file:
        file.write('{"step": 9, "lo')
    page = Page([folder], tmp_path / "report.html")
    assert page.tags.count("svg") == charts and "unfinished" in page.texts
    assert not {"nan", "None", "MFU (BF16 peak)", "Numerics"} & set(page.texts)


def test_a_million_steps_keep_their_spikes_in_a_small_chart():
    steps = np.arange(1.0, 1_000_001)
    losses = np.random.default_rng(0).uniform(2, 3, len(steps))
    losses[[123_456, 654_321, 777_777]] = 50, 0.6, np.nan
    kept = dict(zip(*downsample(steps, losses), strict=True))
    assert (kept[123_457], kept[654_322], min(kept), max(kept)) == (50, 0.6, 1, 1_000_000)
    curves = [Curve(steps, losses, "blue"), Curve(steps[::2], np.zeros(500_000), "red", "marks")]
    assert len(draw_chart("loss", curves, wide=True, from_zero=False)) < 200_000


def test_a_folder_is_no_place_for_the_page(tmp_path):
    with pytest.raises(InputError, match="not a file"):
        write_report([make_run(tmp_path, [])], tmp_path)
