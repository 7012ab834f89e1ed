"""numerics.jsonl, and its heat maps."""

import base64
import io
import json
import re

import pytest
from matplotlib.colors import to_hex
from matplotlib.image import imread

from halfstep.errors import InputError
from halfstep.runs import heat_maps
from halfstep.runs.folder import RunFolder
from halfstep.runs.numerics import NumericsLog, iterate_numerics
from halfstep.runs.report import write_report

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LOW, MIDDLE, HIGH = heat_maps.COLORS[::2]


def record(step, amaxes, error=None):
    def operand(amax):
        rounding = {"relative_error": error, "underflow": 0.0, "overflow": 0.0}
        recipes = {"recipes": {"nvfp4": {"rowwise": rounding | {"relative_error": 0}, "columnwise": rounding}}}
        return {"non_finite": 0, "amax": amax, "l2_norm": 0.0, "block_dynamic_range": 3} | (recipes if error else {})

    layers = {name: dict.fromkeys(("input", "weight", "gradient"), operand(amax)) for name, amax in amaxes.items()}
    return {"format": 1, "step": step, "layers": layers}


def written(path, *lines):
    folder = RunFolder(path)
    folder.numerics_file.write_text("".join(x if isinstance(x, str) else json.dumps(x) + "\n" for x in lines))
    return folder


def colors(image):
    return [[to_hex(pixel) for pixel in row] for row in imread(io.BytesIO(base64.b64decode(image.split(",")[1])))]


def test_cells_have_the_colors_of_their_values():
    maps = heat_maps.draw_heat_maps(
        [
            record(1, {"blocks.0.a": 1, "blocks.0.b": 0, "blocks.1.a": 10}),
            record(5, {"blocks.0.a": 100, "blocks.0.b": 1, "blocks.1.a": None}, error=0.25),
        ]
    )
    amax, error = maps.figures["Largest magnitude"][0], maps.figures["nvfp4: relative error"][2]
    assert [colors(image) for image in amax.images] == [[[LOW, HIGH], [MIDDLE, heat_maps.NOT_FINITE]], [[LOW, LOW]]]
    assert amax[1:] == ("1", "100", "first not finite: blocks.1.a, step 5")
    assert colors(error.images[1]) == [[heat_maps.NOT_MEASURED, LOW]] and error.high == "25%"
    assert [[name for _, name in band.labels] for band in maps.bands] == [["blocks.0.a", "blocks.1.a"], ["blocks.0.b"]]


def test_a_spike_survives_among_many_steps():
    maps = heat_maps.draw_heat_maps(record(step, {"head": 9 if step == 778 else 1}) for step in range(1, 1201))
    panel = maps.figures["Largest magnitude"][0]
    assert colors(panel.images[0]) == [[LOW] * 77 + [HIGH] + [LOW] * 42]
    assert (maps.steps_in_column, panel.worst) == (10, "highest: head, step 778")


def test_labels_of_many_layers_do_not_overlap():
    maps = heat_maps.draw_heat_maps([record(1, {f"blocks.{i}.{kind}": 1 for i in range(80) for kind in "abcd"})])
    tops = [top for top, _ in maps.bands[0].labels]
    assert len(tops) >= 4 and tops[1] - tops[0] > 14 and sum(band.pixels for band in maps.bands) < 700


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    folder = written(tmp_path, record(1, {"<script>": 1}), record(2, {"<script>": 2}, 0.1), '{"format": 1, "step": 3')
    write_report([folder], folder.report_file)
    page = folder.report_file.read_text()
    assert "highest: &lt;script&gt;, step 2" in page and "<script" not in page and "img-src data:" in page
    sources = re.findall(r'src="([^"]*)"', page)
    assert len(sources) == 6 * 3 and all(source.startswith("data:image/png;base64,") for source in sources)


@pytest.mark.parametrize(
    "damaged",
    [{"step": 2}, record(2, {}) | {"layers": []}, record(2, {"head": "1"}), record(2, {"head": 1}, [1]), "{]\n"],
)
def test_a_damaged_line_is_named_and_does_not_block_a_resume(damaged, tmp_path, capsys):
    folder = written(tmp_path, record(1, {"head": 1}), damaged, record(3, {"head": 1}))
    with pytest.raises(InputError, match=r"numerics\.jsonl:2"):
        write_report([folder], folder.report_file)
    with NumericsLog(folder, 3):
        assert [one["step"] for one in iterate_numerics(folder)] == [1, 3]
    assert "numerics.jsonl:2 is damaged" in capsys.readouterr().out


def test_a_later_format_is_refused_and_kept(tmp_path):
    folder = written(tmp_path, {"format": 2, "step": 1})
    with pytest.raises(InputError, match=r"format 2.*Upgrade"), NumericsLog(folder, 1):
        pass
    assert json.loads(folder.numerics_file.read_text()) == {"format": 2, "step": 1}


def test_a_file_that_an_editor_has_saved(tmp_path):
    folder = written(tmp_path, f"\ufeff{json.dumps(record(1, {}))}\r\n\r\n{json.dumps(record(2, {}))}")
    with NumericsLog(folder, 2) as log:
        log.write(record(3, {}))
    assert [one["step"] for one in iterate_numerics(folder)] == [1, 2, 3]
    folder.numerics_file.write_bytes(folder.numerics_file.read_bytes().replace(b"\n", b"\r"))
    with pytest.raises(InputError, match=r"numerics\.jsonl:1"):  # and not one long line that was cut
        list(iterate_numerics(folder))
