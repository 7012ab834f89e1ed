"""The module paths under which Transformer Engine's users import each name."""

import importlib.machinery
import importlib.util
from functools import cache
from types import ModuleType

from halfstep.compat import te

_CONTEXTS = "autocast fp8_autocast quantized_model_init fp8_model_init get_default_recipe"
_QUERIES = "is_fp8_available is_fp8_block_scaling_available is_mxfp8_available is_nvfp4_available"
_UNDER_PYTORCH = {
    "module": "Linear GroupedLinear LayerNorm RMSNorm LayerNormLinear LayerNormMLP",
    "module.linear": "Linear",
    "module.grouped_linear": "GroupedLinear",
    "module.layernorm": "LayerNorm",
    "module.rmsnorm": "RMSNorm",
    "module.layernorm_linear": "LayerNormLinear",
    "module.layernorm_mlp": "LayerNormMLP",
    "attention": "DotProductAttention MultiheadAttention RotaryPositionEmbedding",
    "attention.dot_product_attention": "DotProductAttention",
    "attention.multi_head_attention": "MultiheadAttention",
    "attention.rope": "RotaryPositionEmbedding apply_rotary_pos_emb",
    "transformer": "TransformerLayer",
    "quantization": f"{_CONTEXTS} {_QUERIES}",
    "fp8": _CONTEXTS,
    "distributed": "checkpoint",
    "graph": "make_graphed_callables",
    "cross_entropy": "parallel_cross_entropy",
    "permutation": "moe_permute moe_permute_with_probs moe_unpermute",
    "quantized_tensor": "QuantizedTensor",
    "tensor": "QuantizedTensor",
    "tensor.utils": "cast_master_weights_to_fp8 post_all_gather_processing",
}


@cache
def modules() -> dict[str, ModuleType]:
    """Each has a spec, for `importlib.util.find_spec`, and no folder, so that any other path fails to import."""
    tables = {
        "": {"__version__": "2.10.0"},
        ".common": {},
        ".common.recipe": {name: getattr(te.recipe, name) for name in te.recipe.__all__},
        ".pytorch": {name: getattr(te, name) for name in te.__all__},
    }
    for path, names in _UNDER_PYTORCH.items():
        tables[f".pytorch.{path}"] = {name: getattr(te, name) for name in names.split()}
    made: dict[str, ModuleType] = {}
    for path, table in tables.items():
        spec = importlib.machinery.ModuleSpec(f"transformer_engine{path}", None, is_package=True)
        made[spec.name] = module = importlib.util.module_from_spec(spec)
        vars(module).update(table)
        if path:
            parent, _, name = spec.name.rpartition(".")
            setattr(made[parent], name, module)
    return made
