import pytest
import torch
from support.numerics import relative_error

import halfstep


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_decoder_compiles_to_one_graph(device):
    model, tokens = halfstep.load_model("tiny", device=device), torch.randint(256, (2, 32), device=device)
    results = []
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        hidden = run(tokens)
        results.append([hidden, *torch.autograd.grad(hidden[..., :7].sum(), list(model.parameters()))])
    errors = [relative_error(*pair) for pair in zip(*results, strict=True)]
    assert max(errors) < (1e-5 if device == "cpu" else 2e-2)
