import re
from pathlib import Path

from halfstep.spec.keys import KEYS
from halfstep.spec.recipe import load_config
from halfstep.spec.reference import render_reference


def test_the_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "config.md"
    assert page.read_text("utf-8") == render_reference(), "run: python -m halfstep.spec.reference > docs/config.md"


def test_every_key_has_a_row_with_its_meaning():
    rows = dict(re.findall(r"^\| `([\w.]+)` \| .+ \| .+ \| (.+) \|$", render_reference(), re.MULTILINE))
    assert list(rows) == list(KEYS)
    assert all(meaning.endswith(".") for meaning in rows.values())


def test_the_examples_load(tmp_path, monkeypatch):
    page = render_reference()
    recipe = tmp_path / "my-recipe.yaml"
    recipe.write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.setenv("CORPUS", "corpus")
    assert load_config(recipe).data.train[0].path == "corpus/*.jsonl"
    table = page.partition("## Values and overrides")[2].partition("## ")[0]
    overrides = re.findall(r"`'?(\w+\.[\w.]+=.+?)'?`", table)
    assert load_config(recipe, overrides).model.config == {"rope_scaling": {"rope_type": "linear", "factor": 4}}
