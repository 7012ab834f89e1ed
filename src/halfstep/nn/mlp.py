"""The gated feed-forward layer."""

from torch import Tensor, nn

from halfstep.nn.linear import Linear
from halfstep.ops.glu import gated_mlp
from halfstep.spec.model import MlpSpec


class GatedMLP(nn.Module):
    def __init__(self, spec: MlpSpec, hidden: int, backend: str) -> None:
        super().__init__()
        self.gate_up = Linear(hidden, 2 * spec.width, spec.bias, backend)
        self.down = Linear(spec.width, hidden, spec.bias, backend)
        self.backend = backend

    def forward(self, x_TD: Tensor) -> Tensor:
        gate_up, down = self.gate_up.for_gemm(x_TD.dtype), self.down.for_gemm(x_TD.dtype)
        return gated_mlp(x_TD, gate_up, down, self.gate_up.bias, self.down.bias, self.backend)
