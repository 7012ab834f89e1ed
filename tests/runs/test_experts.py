"""experts.jsonl, and the maps that are drawn from it."""

import base64
import io
import json

import pytest
from matplotlib.colors import to_hex
from matplotlib.image import imread

from halfstep.errors import InputError
from halfstep.runs.experts import ExpertsLog, iterate_experts, load_figures
from halfstep.runs.folder import RunFolder
from halfstep.runs.load_maps import COLORS, IDLE, draw_load_maps
from halfstep.runs.report import write_report

LOADS = {"blocks.0.feed_forward": [4, 4, 4, 4, 4, 4, 4, 4], "blocks.1.feed_forward": [0, 0, 0, 0, 0, 32, 0, 0]}


def test_figures_are_those_of_the_worst_layer_and_of_all_experts():
    assert load_figures(LOADS | {"predictors.0": [0, 0]}) == {"expert_imbalance": 8, "idle_experts": 9}


def test_a_long_run_keeps_about_a_hundred_steps(tmp_path):
    with ExpertsLog(folder := RunFolder(tmp_path), 0, 1234) as log:
        for step in range(1, 1235):
            log.offer(step, LOADS)
    assert [record["step"] for record in iterate_experts(folder)] == [1, *range(13, 1234, 13), 1234]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "Upgrade Halfstep"), ({"layers": {"a": [1, None]}}, ":1: "), ({"layers": []}, ":1: ")],
)
def test_a_later_format_or_a_damaged_line_is_refused(change, message, tmp_path):
    folder = RunFolder(tmp_path)
    folder.experts_file.write_text(json.dumps({"format": 1, "step": 1, "layers": LOADS} | change) + "\n")
    with pytest.raises(InputError, match=message):
        list(iterate_experts(folder))


def test_maps_show_each_expert_and_the_extremes_of_each_step():
    def colors(image):
        pixels = imread(io.BytesIO(base64.b64decode(image.partition(",")[2])))
        return [[to_hex(pixel) for pixel in row] for row in pixels]

    even, crowded = COLORS[2], COLORS[-1]
    maps = draw_load_maps([{"step": 1, "layers": dict.fromkeys(LOADS, [1] * 8)}, {"step": 9, "layers": LOADS}])
    ((last, busiest, idlest),) = [map(colors, band) for band in maps.images]
    assert last == [[even] * 8, [IDLE] * 5 + [crowded] + [IDLE] * 2]
    assert (busiest, idlest) == ([[even, even], [even, crowded]], [[even, even], [even, IDLE]])
    assert maps.busiest.startswith("expert 5 of blocks.1.feed_forward, with 8.00")


def test_the_report_shows_a_mixtures_figures_only_where_there_are_any(tmp_path):
    folder = RunFolder(tmp_path)

    def shown():
        write_report([folder], folder.report_file)
        return [title in folder.report_file.read_text() for title in ("Expert load", "Balance loss", "Router z-loss")]

    assert shown() == [False, False, False]
    folder.metrics_file.write_text('{"step": 1, "aux_loss": 1.5}\n')
    with ExpertsLog(folder, 0, 1) as log:
        log.offer(1, LOADS)
    assert shown() == [True, True, False]
