"""Keeps a mixture's experts evenly loaded: the routers' own losses, and the biases that move against the load."""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.models.decoder import Decoder
from halfstep.nn.moe import Balance, MixtureOfExperts
from halfstep.runs.resolve import Resolved


class Load(NamedTuple):
    layers: list[str]
    tokens_LE: Tensor  # on the host, and valid once the device has ended the step

    def read(self) -> dict[str, list[int]]:
        return dict(zip(self.layers, self.tokens_LE.tolist(), strict=True))


class Balancer:
    """For a model that has a mixture. Its tallies stay in place, where a CUDA graph will find them."""

    def __init__(self, model: Decoder, run: Resolved) -> None:
        routers = {name: one.router for name, one in model.named_modules() if isinstance(one, MixtureOfExperts)}
        (experts,) = {router.spec.experts for router in routers.values()}
        self._layers, self._moe = list(routers), run.moe
        self._load_LE = torch.zeros(len(routers), experts, dtype=torch.int64, device=model.device)
        self._losses = torch.zeros(2, dtype=torch.float32, device=model.device)
        self.tallies = [self._load_LE, self._losses]
        asked = self._moe.aux_loss, self._moe.z_loss, self._moe.force_balance, run.config.data.seq_len
        share = 1 / (run.config.train.global_batch * len(routers))
        for router, load_E in zip(routers.values(), self._load_LE, strict=True):
            router.balance = Balance(*asked, share, load_E, self._losses)
        biases = enumerate(router.balance_bias for router in routers.values())
        self._biases = {layer: bias for layer, bias in biases if bias is not None}

    @torch.no_grad()
    def end_step(self, loss: Tensor, norm: Tensor) -> tuple[dict[str, Tensor], Load]:
        """Moves the biases, unless the optimizer has skipped the step. Returns the tallies, and clears them."""
        load_LE = self._load_LE
        if self._moe.bias_update:
            # In integers, so that an expert whose load is the mean stays just where it is.
            wanting_LE = (load_LE.sum(1, keepdim=True) - load_LE * load_LE.shape[1]).sign()
            moves_LE = (wanting_LE * (loss.isfinite() & norm.isfinite())).float() * self._moe.bias_update
            torch._foreach_add_(list(self._biases.values()), [moves_LE[layer] for layer in self._biases])
        aux_loss, z_loss = self._losses.clone()
        load = Load(self._layers, load_LE.to("cpu", non_blocking=True, copy=True))
        for tally in self.tallies:
            tally.zero_()
        return {"aux_loss": aux_loss} | ({"router_z_loss": z_loss} if self._moe.z_loss else {}), load
