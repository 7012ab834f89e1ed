"""eval, generate, export and report."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from data.corpora import write_jsonl, write_megatron
from huggingface_hub import constants
from support import hf, runs

CPU = "run.device=cpu"
SENTENCE = "half a step at a time"


@pytest.fixture(scope="module")
def _learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    text = write_jsonl(folder / "one.jsonl", [SENTENCE] * 50)
    overrides = (f"data.seq_len={len(SENTENCE)}", "data.valid_fraction=0", "train.steps=120", "optim.lr=1e-2")
    runs.train(f"data.train={text}", f"run.dir={folder / 'run'}", *overrides)
    return folder / "run"


@pytest.fixture
def run(_learned):
    """A run that knows one sentence by heart."""
    return shutil.copytree(_learned, "run")


def evaluate(*arguments):
    result = runs.cli("eval", *arguments, CPU, "--json")
    assert result.code == 0, result
    return json.loads(result.out)


def generate(*arguments):
    result = runs.cli("generate", *arguments, CPU)
    assert result.code == 0, result
    return result.out


@pytest.mark.parametrize("rows", [1, 3])
def test_eval_gives_transformers_token_mean(rows):
    theirs = hf.saved_model("mistral", "model")
    documents = [torch.randint(96, (length,)).tolist() for length in (2, 9, 40, 17)]
    write_megatron(Path("tokens"), documents)
    # Only the document that is longer than a row is split.
    pieces = [*documents[:2], documents[2][:33], documents[2][32:], documents[3]]
    found = evaluate("model", "tokens.bin", "data.seq_len=32", f"train.micro_batch={rows}")
    assert found["tokens"] == 64 and found["loss"] == pytest.approx(
        hf.summed_loss(theirs, pieces).item() / 64, rel=1e-6
    )
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))


def test_eval_agrees_with_validation_and_with_the_export():
    runs.write_text("valid.jsonl", documents=5, seed=1)
    summary = runs.train("data.valid=valid.jsonl")
    runs.cli("export", "run", "out", "--dtype", "fp32")
    found = evaluate("run", "valid.jsonl")
    assert found["seq_len"] == 16 and found["loss"] == pytest.approx(summary["valid_loss"], rel=1e-6)
    assert evaluate("out", "valid.jsonl", "data.seq_len=16") == found
    assert runs.cli("eval", "run", "valid.jsonl", CPU).out.startswith(f"loss {found['loss']:.4f}")
    rounded = evaluate("run", "valid.jsonl", "precision.dtype=bf16")["loss"]
    assert rounded != found["loss"] and rounded == pytest.approx(found["loss"], rel=0.01)


def test_remarks_stay_out_of_the_json():
    result = runs.cli("eval", "tiny", "text.jsonl", "optim.lr=1", "data.seq_len=2049", CPU, "--json")
    assert json.loads(result.out)["loss"] == pytest.approx(math.log(288), rel=0.1)
    assert all(part in result.err for part in ("optim.lr is not used", "weights are random", "beyond the model's"))


def test_greedy_text_ends_where_the_document_did(run):
    assert generate(run, "--prompt", "half", "--temperature", 0) == SENTENCE + "\n"
    assert generate(run, "--prompt", "half", "--temperature", 0, "--max-tokens", 4) == "half a s\n"


def test_the_export_writes_the_same_text_in_transformers(run):
    runs.cli("export", run, "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    ids = transformers.AutoModelForCausalLM.from_pretrained("out").generate(
        **tokenizer("half", return_tensors="pt"), max_new_tokens=50
    )
    assert tokenizer.decode(ids[0]) == SENTENCE + tokenizer.eos_token


def test_a_stop_token_of_the_generation_config_ends_the_text(run):
    runs.cli("export", run, "out")
    Path("out/generation_config.json").write_text(json.dumps({"eos_token_id": [256, ord("p")]}))
    assert generate("out", "--prompt", "half", "--temperature", 0) == "half a ste\n"


def test_the_seed_decides_the_sample(run):
    samples = [generate(run, "--prompt", "", "--temperature", 5, f"run.seed={seed}") for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


def test_report(run):
    Path(run, "report.html").unlink()
    assert runs.cli("report", run).code == 0 and "<svg" in Path(run, "report.html").read_text()
    shutil.copytree(run, "the-other")
    assert runs.cli("report", run, "the-other").code == 0 and "the-other" in Path("report.html").read_text()
    assert runs.cli("report", run, "--out", "pages/a.html").code == 0 and Path("pages/a.html").exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("eval ./rnu text.jsonl", "MODEL: ./rnu is not a folder or a known name. Did you mean run?"),
        ("eval run txet.jsonl", "DATA: txet.jsonl does not exist"),
        ("eval run text.jsonl data.valid=text.jsonl", "data.valid cannot be set here"),
        ("eval run text.jsonl seq_len=4", "Did you mean data.seq_len?"),
        ("eval small text.jsonl", "data.tokenizer"),
        ("generate run/checkpoints --prompt a", "Did you mean run/checkpoints/step-120?"),
        ("generate run --prompt a --temperature inf", "--temperature"),
        ("generate run --prompt \udcff", "not valid Unicode"),
        ("export rnu out", "Did you mean run?"),
        ("export tiny out", "RUN"),
        ("export text.jsonl out", "is a file"),
        (f"export {'x' * 300} out", "too long"),
        ("export \udcff out", "RUN"),
        ("report rnu", "no run folder at rnu"),
        ("report . run", "not a run folder"),
    ],
)
def test_bad_input_gets_one_message(run, arguments, named, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert named in runs.refusal(*arguments.split())


@pytest.mark.parametrize(
    "arguments", ["trian", "generate run", "generate run --prompt a --max-tokens 0", "export a b --dtype fp8"]
)
def test_a_wrong_command_line_exits_2(arguments):
    result = runs.cli(*arguments.split())
    assert result.code == 2 and "Error:" in result.err and result.out == ""


def test_export_needs_a_run_with_a_checkpoint():
    runs.train("checkpoint.every=0")
    hf.saved_model("llama-2", "model")
    assert "no checkpoint yet" in runs.refusal("export", "run", "out")
    assert "Hugging Face folder already" in runs.refusal("export", "model", "out")
