"""Hugging Face folders in: every form of weight file, and every way in which one can be wrong."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import hf, runs

import halfstep
from halfstep.models.files import TensorFiles

pytestmark = pytest.mark.usefixtures("dirty_memory")
WEIGHTS, CONFIG = Path("model/model.safetensors"), Path("model/config.json")
TOKENS = torch.arange(40)[None] * 7 % 96
NORM = "model.layers.1.input_layernorm.weight"


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    runs.enter(tmp_path, monkeypatch)
    return hf.saved_model("llama-3", "model")


def assert_loads_as(theirs, source="model"):
    ours = halfstep.load_model(source)
    torch.testing.assert_close(ours.logits(ours(TOKENS)), theirs(TOKENS).logits, rtol=1e-4, atol=1e-4)


def assert_refused(message):
    with pytest.raises(halfstep.InputError, match=re.escape(message)):
        halfstep.load_model("model")


def change_weights(changes):
    weights = {name: tensor.clone() for name, tensor in load_file(WEIGHTS).items()} | changes
    save_file({name: tensor for name, tensor in weights.items() if tensor is not None}, WEIGHTS)


def test_shards(theirs):
    theirs.save_pretrained("sharded", max_shard_size="60KB")
    shards = sorted(Path("sharded").glob("*.safetensors"))
    assert len(shards) > 2
    assert_loads_as(theirs, "sharded")
    shards[1].unlink()
    with pytest.raises(halfstep.InputError, match=f"{shards[1].name}: No such file"):
        halfstep.load_model("sharded")


@pytest.mark.parametrize("archive", [True, False])
def test_a_pickled_file_with_a_copy_of_the_tied_head(theirs, archive):
    WEIGHTS.unlink()
    weights = theirs.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    assert "lm_head.weight" in weights
    torch.save(weights, "model/pytorch_model.bin", _use_new_zipfile_serialization=archive)
    assert_loads_as(theirs)


def test_pickled_shards(theirs):
    WEIGHTS.unlink()
    weights = theirs.state_dict()
    homes = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(weights)}
    for file in set(homes.values()):
        torch.save({name: weights[name] for name in weights if homes[name] == file}, f"model/{file}")
    Path("model/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_loads_as(theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_become_fp32(theirs, dtype):
    theirs.to(dtype).save_pretrained("model")
    weight = halfstep.load_model("model").embedding.weight
    assert weight.dtype == torch.float32 and torch.equal(weight, theirs.model.embed_tokens.weight.float())


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("content", [{"a": MakesAFolder()}, [1, 2], torch.ones(3), {"state_dict": {}}, {1: TOKENS}])
def test_a_pickle_of_anything_else_is_refused_and_not_run(theirs, content):
    WEIGHTS.unlink()
    torch.save(content, "model/pytorch_model.bin")
    assert_refused("pytorch_model.bin")
    assert not Path("made").exists()


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_an_unfinished_download(theirs, file):
    if file.endswith(".bin"):
        WEIGHTS.unlink()
        torch.save(theirs.state_dict(), f"model/{file}")
    path = Path("model", file)
    for content in (path.read_bytes()[:-100], b"", b"<html>", b"junk", b"\x80\x02J"):
        path.write_bytes(content)
        assert_refused(f"{file} is damaged")
    path.write_text("version git-lfs/spec/v1\noid sha256:0\nsize 9\n")
    assert_refused("git lfs pull")
    path.unlink()
    path.symlink_to("gone")
    assert_refused(f"{file}: No such file")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks tensors that its config needs: {NORM}"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(88)}, "its config lacks: model.layers.0.mlp.up_proj.bias"),
        ({NORM.replace("1", "2"): torch.ones(64)}, "its config lacks: model.layers.2"),
        ({NORM: torch.ones(8, 8)}, f"{NORM} has shape (8, 8), but the config needs (64,)"),
        ({NORM: torch.ones(64, dtype=torch.int8)}, "quantized"),
        ({NORM: torch.full((64,), torch.inf)}, "NaN or infinite"),
        ({"lm_head.weight": torch.ones(96, 64)}, "tie_word_embeddings=false"),
    ],
)
def test_tensors_that_do_not_fit_the_config(theirs, changes, message):
    change_weights(changes)
    assert_refused(message)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        *(("config.json", text) for text in ("", "{", "[]", '{"a": 1,}')),
        *(("generation_config.json", text) for text in ("{", "3", '{"eos_token_id": {}}', '{"eos_token_id": ["2"]}')),
        *(("model.safetensors.index.json", f'{{"weight_map": {text}}}') for text in ("", "[]", "{}", '{"a": null}')),
    ],
)
def test_a_damaged_json_file_is_named(theirs, file, text):
    WEIGHTS.unlink()
    Path("model", file).write_text(text)
    assert_refused(f"model/{file}")


def test_a_file_that_is_rotated_away_while_it_is_read(theirs):
    tensors = TensorFiles([WEIGHTS])
    WEIGHTS.unlink()
    with pytest.raises(halfstep.RunError, match="was deleted"):
        tensors[NORM]


def test_a_config_as_windows_saves_it(theirs):
    CONFIG.write_text(CONFIG.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_loads_as(theirs)


def test_weights_in_a_form_that_is_not_read_never_become_random_ones(theirs):
    WEIGHTS.rename("model/consolidated.00.pth")
    assert_refused("model.weights=random")
    Path("model/consolidated.00.pth").unlink()
    assert "holds no weights" in runs.cli("check", *runs.from_folder("model"), "data.mock=true").out


def test_the_first_layers_alone_and_random_weights(theirs):
    overrides = (*runs.from_folder("model"), "data.mock=true", "optim.lr=0", "train.steps=1")
    runs.train(*overrides, "model.layers=1")
    del theirs.model.layers[1]
    assert_loads_as(theirs, "run")
    runs.train(*overrides, "model.weights=random", "model.init_std=0.5", "run.dir=random")
    assert runs.tensors("random")["embedding.weight"].std() == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize(
    ("source", "options", "named"),
    [
        ("", {}, "model.source"),
        ("tiny", {"device": "gpu"}, "run.device"),
        ("tiny", {"device": "cuda:x"}, "run.device"),
        ("tiny", {"dtype": "fp16"}, "precision.dtype"),
        ("~no-such-user/model", {}, "is not a folder"),
        ("x" * 300, {}, "too long"),
        ("model/config.json", {}, "give the folder"),
        ("./modle", {}, "Did you mean model?"),
        (".", {}, "Did you mean model?"),
    ],
)
def test_bad_arguments(theirs, source, options, named):
    with pytest.raises(halfstep.InputError, match=re.escape(named)):
        halfstep.load_model(source, **options)
