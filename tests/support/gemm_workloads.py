"""Quantized GEMMs for `compile_kernels`."""

import torch

from halfstep.ops.matmul import add_matmul, matmul
from halfstep.ops.quantize import quantize_both
from halfstep.ops.quantize.source import Source
from halfstep.spec.precision import RECIPES, Recipe

EVERY_RECIPE = (*map(Recipe, RECIPES), Recipe("mxfp4", fp8_activations=True))


def operands(recipe, arch, rows, depth):
    return [
        quantize_both(Source(torch.zeros(count, depth)), scheme, True, False, "reference").rowwise
        for count, scheme in zip((rows, 256, 256), recipe.operands(fnuz=arch == "gfx942"), strict=True)
    ]


def gemms(arch, recipes=EVERY_RECIPE):
    for recipe in recipes:
        x, weight, _ = operands(recipe, arch, 256, 512)
        matmul(x, weight, torch.bfloat16, "triton", torch.zeros(256), fast=True)
        x, _, grad = operands(recipe, arch, 256, 160)
        add_matmul(torch.zeros(256, 256), grad, x, "triton")
