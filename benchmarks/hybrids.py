"""Trains a proxy of each hybrid and sparse-attention family on real text, and times transformers on the same rows.

python benchmarks/hybrids.py --data TEXT --tokenizer TOKENIZER [key=value ...] [--only NAME ...] [--no-peer] [--plan]

A proxy has the released widths and heads, a block of each kind, a few experts, and the tokenizer's vocabulary. Give one
long document, such as a .txt file: selection drops keys only past 2,048 tokens, and transformers reads a row as one.

transformers has FP32 weights, BF16 autocast and fused AdamW. It runs its own recurrences, or with `--peer-fla` those of
fla-core, which first tune for minutes. It gets the fastest attention, experts and micro-batch that run, and recomputes
only if nothing else fits. It has no Zebra-Llama, and no memory for `deepseek-v4-131k`. Each side has a process of its
own, which ends at `--limit` seconds.
`--plan` only says whether our side fits an H100. `--tiny` shrinks everything, to try this script on a CPU.
"""

import argparse
import contextlib
import gc
import importlib.util
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfstep
from halfstep.data.tokenizer import load_tokenizer
from halfstep.runs.plan.projection import Planner
from halfstep.runs.plan.search import with_micro_batch
from halfstep.runs.resolve import resolve
from halfstep.runs.sizing import open_run_data
from halfstep.spec.architecture import exported_config
from halfstep.spec.config import Config
from halfstep.spec.families import FAMILIES
from halfstep.spec.gpus import GPUS
from halfstep.spec.presets import PRESETS

Figures = dict[str, Any]


class Proxy(NamedTuple):
    preset: str
    layers: int
    changes: dict[str, Any]
    length: int = 4096
    rows: int = 8  # of a step
    peer: bool = True
    settings: tuple[str, ...] = ()


_V4 = {"compress_ratios": [0, 4, 128], "num_hidden_layers": 3, "num_hash_layers": 1, "n_routed_experts": 8}
_V4_LONG = {"hidden_size": 2048, "moe_intermediate_size": 1024, "n_routed_experts": 16, "vocab_size": 32768}
_GENTLE = ("optim.lr=3e-5",)  # at the usual rate, the first step throws the widest models off
_MINIMAX = {"layer_types": ["full_attention", *["minimax_m3_sparse"] * 2], "num_hidden_layers": 3}
_MINIMAX |= {"mlp_layer_types": ["dense", "sparse", "sparse"], "num_local_experts": 8}
PROXIES = {
    # transformers' own state space takes memory by the chunk's size, which does not change the function.
    "mamba2": Proxy("mamba2-2.7b", 4, {"chunk_size": 64}, length=2048, rows=16),
    "qwen3-next": Proxy("qwen3-next-80b-a3b", 4, {"num_experts": 64}),
    "kimi-linear": Proxy("kimi-linear-48b-a3b", 4, {"num_experts": 32}),
    "deepseek-v3.2": Proxy("deepseek-v3.2", 2, {"first_k_dense_replace": 1, "n_routed_experts": 16}, settings=_GENTLE),
    "deepseek-v4": Proxy("deepseek-v4-flash", 3, _V4),
    "glm-5": Proxy("glm-5.3-flash", 4, {"n_routed_experts": 16}),
    "minimax-m3": Proxy("minimax-m3", 3, _MINIMAX, settings=_GENTLE),
    "zaya": Proxy("zaya1-8b", 4, {}),
    "zebra-llama": Proxy("zebra-llama-mamba-1b", 4, {}, peer=False),
    "deepseek-v4-131k": Proxy("deepseek-v4-flash", 4, _V4_LONG, 2**17, 1, False, ("train.recompute=full",)),
}
# Each is set in the families that have it.
TINY = {
    "hidden_size": 64, "num_heads": 2, "num_attention_heads": 8, "num_key_value_heads": 2, "q_lora_rank": 32,
    "kv_lora_rank": 32, "o_lora_rank": 16, "intermediate_size": 64, "moe_intermediate_size": 32, "index_topk": 8,
    "dense_intermediate_size": 64, "shared_intermediate_size": 32, "index_block_size": 4, "index_topk_blocks": 2,
    "index_n_heads": 2, "linear_num_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 64,
}  # fmt: skip
_NO_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "projection_intermediate_size": 8}
_PEER_STEPS, _LONG_STEPS = 3, 4
_SLOW_PASS = 1.5  # seconds: the optimizer hardly counts beside such a micro-batch, so one stands for a step


def config_of(name: str, given: argparse.Namespace, folder: Path) -> Config:
    proxy = PROXIES[name]
    model = PRESETS[proxy.preset] | {"vocab_size": 0} | proxy.changes
    model["vocab_size"] = max(model["vocab_size"], -(-load_tokenizer(given.tokenizer).vocab_size // 128) * 128)
    if given.tiny:
        model |= {key: size for key, size in TINY.items() if key in FAMILIES[model["model_type"]].model_fields}
        if "kv_lora_rank" in model:  # every head has its own keys
            model["num_key_value_heads"] = model["num_attention_heads"]
        elif model["model_type"] == "deepseek_v4":
            model["num_key_value_heads"] = 1
    (folder / "config.json").write_text(json.dumps(model))
    length, rows = (160, 2) if given.tiny else (proxy.length, proxy.rows)
    steps = min(given.steps, _LONG_STEPS) if proxy.rows == 1 else given.steps
    settings = [f"model.source={folder}", "model.weights=random", f"model.layers={proxy.layers}"]
    settings += [f"data.train={given.data}", f"data.tokenizer={given.tokenizer}", "data.valid_fraction=0"]
    settings += [f"data.seq_len={length}", f"train.global_batch={rows}", "train.micro_batch=auto"]
    settings += [f"train.steps={steps}", "train.eval_every=0", "checkpoint.every=0", f"run.dir={folder / 'run'}"]
    settings += [f"run.device={_device(given)}", *proxy.settings]
    return halfstep.load_config("pretrain", [*settings, *given.overrides])


def _device(given: argparse.Namespace) -> str:
    return "cpu" if given.tiny else "cuda"


def planned(config: Config) -> str:
    run = with_micro_batch(resolve(config), gpu := GPUS["h100"])
    plan = Planner(run, gpu).project(run.config, run.grid, run.micro_batch)
    rate, verdict = config.train.global_batch * config.data.seq_len / plan.step, "" if plan.fits else ", does NOT fit"
    return f"{rate:>9,.0f} tokens/s {plan.peak / 2**30:>5.1f} GiB  micro-batch {run.micro_batch}{verdict}"


def ours(config: Config) -> Figures:
    with contextlib.redirect_stdout(io.StringIO()):
        summary = halfstep.train(config)
    records = [json.loads(line) for line in Path(config.run.dir, "metrics.jsonl").read_text().splitlines()]
    lines = [
        f"micro-batch {summary['layout']['micro_batch']}, loss {records[0]['loss']:.3f} to {records[-1]['loss']:.3f} "
        f"in {summary['steps']} steps, {summary['skipped_steps']} skipped",
        " ".join(f"{op}={'+'.join(used)}" for op, used in summary["backends"].items()),
        *(f"{op} passed over {'; '.join(reasons)}" for op, reasons in summary["fallbacks"].items()),
    ]
    rate = statistics.median(record["tokens_per_s"] for record in records[len(records) // 2 :])
    return {"tokens_per_s": rate, "gib": summary["peak_memory_gib"], "notes": lines}


class Setting(NamedTuple):
    attention: str
    experts: str
    rows: int = 1
    recompute: bool = False


class Peer:
    def __init__(self, config: Config, device: str, with_fla: bool) -> None:
        if not with_fla:
            sys.modules["fla"] = None  # type: ignore[assignment]
        import transformers

        run, data = open_run_data(resolve(config), False)
        self.device, rows = device, config.train.global_batch
        batches = [data.train_batch(config.run.seed, step * rows, rows) for step in range(_PEER_STEPS)]
        self.steps = [
            [torch.from_numpy(one).view(rows, -1).to(device) for one in (batch.tokens, batch.labels)]
            for batch in batches
        ]
        keys = exported_config(run.model.architecture)
        whole = "text_config" in keys  # transformers has this family only with a vision tower, which stays idle
        keys.get("text_config", keys)["use_cache"] = False
        auto = transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM
        theirs = transformers.AutoConfig.for_model(**keys | ({"vision_config": _NO_VISION} if whole else {}))
        with torch.device(device):
            self.model = auto.from_config(theirs, dtype=torch.float32).train()
        for key, table in self.model.state_dict().items():
            if key.endswith("tid2eid"):  # it starts as zeros, which would send every token to one expert
                table.copy_(torch.rand(len(table), theirs.n_routed_experts).argsort()[:, : table.shape[1]])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), config.optim.lr, fused=True)
        self.has_experts = any(".experts." in name for name, _ in self.model.named_parameters())

    def attentions(self) -> list[str]:
        flash = self.model._supports_flash_attn and importlib.util.find_spec("flash_attn") and self.device == "cuda"
        return ["flash_attention_2"] * bool(flash) + ["sdpa"] * self.model._supports_sdpa + ["eager"]

    def _step(self, tokens: Tensor, labels: Tensor, rows: int) -> float:
        """Seconds."""
        start = time.perf_counter()
        for inputs, targets in zip(tokens.split(rows), labels.split(rows), strict=True):
            with torch.autocast(self.device, torch.bfloat16):
                logits = self.model(input_ids=inputs).logits
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
            del logits
            (loss * rows / len(tokens)).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        if not norm.isfinite():
            raise FloatingPointError("the gradient is not finite")
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def timed(self, setting: Setting) -> tuple[float, float]:
        """Tokens a second, and GiB. One micro-batch warms up."""
        model, on_gpu = self.model, self.device == "cuda"
        self.optimizer.zero_grad()
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        model.set_attn_implementation(setting.attention)
        if self.has_experts:
            model.set_experts_implementation(setting.experts)
        if setting.recompute:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        (tokens, labels), first, second = self.steps
        one_pass = tokens[: setting.rows], labels[: setting.rows], setting.rows
        if self._step(*one_pass) > _SLOW_PASS and (seconds := self._step(*one_pass)) > _SLOW_PASS:
            seconds *= len(tokens) / setting.rows
        else:
            seconds = self._step(*first, setting.rows)
        if seconds < 1:  # too short to trust alone
            seconds = min(seconds, self._step(*second, setting.rows))
        return tokens.numel() / seconds, torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0


def peer(config: Config, device: str, with_fla: bool, out: Path) -> None:
    """Changes one setting at a time. `out` always has the best so far, in case time runs out."""
    model, found, notes = Peer(config, device, with_fla), dict[Setting, tuple[float, float]](), list[str]()

    def attempt(setting: Setting) -> None:
        try:
            found[setting] = model.timed(setting)
            notes.append(f"{setting}: {found[setting][0]:,.0f} tokens/s")
        except Exception as error:  # noqa: BLE001 (a setting may lack memory or a kernel, and says so in any way)
            notes.append(f"{setting}: {type(error).__name__}: {str(error).partition(chr(10))[0][:100]}")
        rate, gib = max(found.values(), default=(0, 0))
        out.write_text(json.dumps({"tokens_per_s": rate, "gib": gib, "notes": notes}))

    def best() -> Setting:
        return max(found, key=found.__getitem__)

    attentions = model.attentions()
    for recompute in (False, True):
        for number, attention in enumerate(attentions):
            for experts in ["grouped_mm", "eager"] if model.has_experts else ["none"]:
                attempt(Setting(attention, experts, 1, recompute))
            if found:
                while (wider := best()._replace(rows=2 * best().rows)).rows <= config.train.global_batch:
                    attempt(wider)
                    if best() != wider:
                        break
                for other in attentions[number + 1 :]:
                    attempt(best()._replace(attention=other))
                return


def apart(name: str, side: str, given: argparse.Namespace) -> float:
    """Runs one side in a fresh process, prints its figures, and returns its tokens a second."""
    with tempfile.TemporaryDirectory() as folder:
        out, log = Path(folder, "figures.json"), Path(folder, "log")
        command = [sys.executable, __file__, *sys.argv[1:], "--child", name, side, folder]
        with log.open("w") as stream:
            try:
                code = subprocess.run(command, stdout=stream, stderr=stream, timeout=given.limit).returncode
                problem = [f"FAILED with exit status {code}"] * bool(code)
            except subprocess.TimeoutExpired:
                problem = [f"STOPPED after {given.limit} s"]
        figures = json.loads(out.read_text()) if out.exists() else {"tokens_per_s": 0, "gib": 0, "notes": []}
        logged = log.read_text().splitlines()
        problem += logged[-15:] if problem else [line[:120] for line in logged if "falling back" in line]
    print(f"  {side:<13}{figures['tokens_per_s']:>9,.0f} tokens/s {figures['gib']:>5.1f} GiB")
    print("".join(f"    {line}\n" for line in figures["notes"] + problem), end="", flush=True)
    return figures["tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--data", required=True)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--only", nargs="+", choices=PROXIES, default=list(PROXIES))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--limit", type=int, default=180)
    for flag in ("--no-peer", "--peer-fla", "--plan", "--tiny"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        name, side, folder = given.child
        config, out = config_of(name, given, Path(folder)), Path(folder, "figures.json")
        if side == "halfstep":
            out.write_text(json.dumps(ours(config)))
        else:
            peer(config, _device(given), given.peer_fla, out)
        return
    complete = True
    for name in given.only:
        with tempfile.TemporaryDirectory() as folder:
            config = config_of(name, given, Path(folder))
            print(f"{name}: {config.model.layers} layers, {config.train.global_batch} x {config.data.seq_len:,} tokens")
            if not given.tiny:
                print(f"  {'plan':<13}{planned(config)}", flush=True)
        if given.plan:
            continue
        sides = ["halfstep"] + ["transformers"] * (PROXIES[name].peer and not given.no_peer)
        rates = [apart(name, side, given) for side in sides]
        complete &= all(rates)
        if len(rates) == 2 and all(rates):
            print(f"  {rates[0] / rates[1]:.2f} times transformers' speed", flush=True)
    sys.exit(not complete)


if __name__ == "__main__":
    main()
