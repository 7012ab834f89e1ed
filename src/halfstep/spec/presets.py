"""Architectures that need no download, as Hugging Face configs. Figures are those of each model's release."""

from typing import Any

_SIZE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _preset(base: dict[str, Any], *sizes: int, tied: bool = False, **more: Any) -> dict[str, Any]:
    return {**base, **dict(zip(_SIZE_KEYS, sizes, strict=True)), "tie_word_embeddings": tied, **more}


def _base(model_type: str, vocab: int, positions: int, theta: float, eps: float, **more: Any) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "max_position_embeddings": positions,
        "rope_theta": theta,
        "rms_norm_eps": eps,
        **more,
    }


def _long_llama(factor: float) -> dict[str, Any]:
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return _base("llama", 128256, 131072, 5e5, 1e-5, rope_scaling={**scaling, "original_max_position_embeddings": 8192})


_LLAMA_2 = _base("llama", 32000, 4096, 1e4, 1e-5)
_LLAMA_3 = _base("llama", 128256, 8192, 5e5, 1e-5)
_LLAMA_31, _LLAMA_32 = _long_llama(8.0), _long_llama(32.0)
_MISTRAL = _base("mistral", 32768, 32768, 1e6, 1e-5, sliding_window=None)
_NEMO = _base("mistral", 131072, 131072, 1e6, 1e-5, sliding_window=None, head_dim=128)
_QWEN_25_SMALL = _base("qwen2", 151936, 32768, 1e6, 1e-6)
_QWEN_25 = _base("qwen2", 152064, 131072, 1e6, 1e-6)
_QWEN_3 = _base("qwen3", 151936, 40960, 1e6, 1e-6, head_dim=128)

PRESETS = {
    # 256 bytes and end-of-text, padded to a multiple of 32 so that GEMMs stay aligned.
    "tiny": _preset(_base("llama", 288, 2048, 1e4, 1e-5), 128, 384, 4, 4, 2, tied=True),
    "small": _preset(_base("llama", 50304, 8192, 1e5, 1e-5), 768, 2432, 12, 12, 4, tied=True),
    "llama-2-7b": _preset(_LLAMA_2, 4096, 11008, 32, 32, 32),
    "llama-2-13b": _preset(_LLAMA_2, 5120, 13824, 40, 40, 40),
    "llama-2-70b": _preset(_LLAMA_2, 8192, 28672, 80, 64, 8),
    "llama-3-8b": _preset(_LLAMA_3, 4096, 14336, 32, 32, 8),
    "llama-3-70b": _preset(_LLAMA_3, 8192, 28672, 80, 64, 8),
    "llama-3.1-8b": _preset(_LLAMA_31, 4096, 14336, 32, 32, 8),
    "llama-3.1-70b": _preset(_LLAMA_31, 8192, 28672, 80, 64, 8),
    "llama-3.1-405b": _preset(_LLAMA_31, 16384, 53248, 126, 128, 8),
    "llama-3.2-1b": _preset(_LLAMA_32, 2048, 8192, 16, 32, 8, tied=True),
    "llama-3.2-3b": _preset(_LLAMA_32, 3072, 8192, 28, 24, 8, tied=True),
    "llama-3.3-70b": _preset(_LLAMA_31, 8192, 28672, 80, 64, 8),
    "mistral-7b-v0.1": _preset(_base("mistral", 32000, 32768, 1e4, 1e-5, sliding_window=4096), 4096, 14336, 32, 32, 8),
    "mistral-7b": _preset(_MISTRAL, 4096, 14336, 32, 32, 8),
    "mistral-nemo-12b": _preset(_NEMO, 5120, 14336, 40, 32, 8),
    "mistral-small-24b": _preset(_NEMO, 5120, 32768, 40, 32, 8, rope_theta=1e8, max_position_embeddings=32768),
    "qwen2.5-0.5b": _preset(_QWEN_25_SMALL, 896, 4864, 24, 14, 2, tied=True),
    "qwen2.5-1.5b": _preset(_QWEN_25_SMALL, 1536, 8960, 28, 12, 2, tied=True, max_position_embeddings=131072),
    "qwen2.5-3b": _preset(_QWEN_25_SMALL, 2048, 11008, 36, 16, 2, tied=True),
    "qwen2.5-7b": _preset(_QWEN_25, 3584, 18944, 28, 28, 4),
    "qwen2.5-14b": _preset(_QWEN_25, 5120, 13824, 48, 40, 8, rms_norm_eps=1e-5),
    "qwen2.5-32b": _preset(_QWEN_25, 5120, 27648, 64, 40, 8, rms_norm_eps=1e-5),
    "qwen2.5-72b": _preset(_QWEN_25, 8192, 29568, 80, 64, 8, rms_norm_eps=1e-5),
    "qwen3-0.6b": _preset(_QWEN_3, 1024, 3072, 28, 16, 8, tied=True),
    "qwen3-1.7b": _preset(_QWEN_3, 2048, 6144, 28, 16, 8, tied=True),
    "qwen3-4b": _preset(_QWEN_3, 2560, 9728, 36, 32, 8, tied=True),
    "qwen3-8b": _preset(_QWEN_3, 4096, 12288, 36, 32, 8),
    "qwen3-14b": _preset(_QWEN_3, 5120, 17408, 40, 40, 8),
    "qwen3-32b": _preset(_QWEN_3, 5120, 25600, 64, 64, 8),
}

BYTE_PRESETS = ("tiny",)
# These belong to no tokenizer, so their vocabulary grows to hold the one that a run names.
OPEN_VOCABULARY = ("tiny", "small")
