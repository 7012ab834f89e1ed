"""A module's forward and backward passes as CUDA graphs, behind a callable that takes part in autograd.

Weights are cast and quantized inside the graph, so it sees every update in place. What it returns are copies, since
the next replay overwrites the originals.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.nn.graphs.assumptions import CONSTANTS, Signature, holdings
from halfstep.nn.graphs.passes import Passes
from halfstep.nn.graphs.recorder import Recorder
from halfstep.nn.matrix import backward_dw, is_watched


def capture(module: nn.Module, /, *sample_args: Any, warmup: int = 2, **sample_kwargs: Any) -> "Captured":
    """Records `module(*sample_args, **sample_kwargs)` and its backward pass, and returns a callable that replays them.

    Later calls must match the sample in shapes, types and constants, and in autocast. Each backward pass must run
    before the next call. In another mode than at capture (`eval`, `no_grad`), the module runs eagerly. The `warmup`
    passes leave gradients, buffers and random generators as they were. The CPU has no graphs: there a replay runs the
    module, under the same rules.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"capture takes a torch.nn.Module, not a {type(module).__name__}")
    if type(warmup) is not int or warmup < 1:
        raise ValueError(f"warmup must be a whole number of at least 1, not {warmup!r}")
    training = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(training):
        return Captured(module, _Graphs(module, Signature(sample_args, sample_kwargs), warmup))


class Captured:
    def __init__(self, module: nn.Module, graphs: "_Graphs") -> None:
        self._module, self._forward = module, module.forward
        self._graphs: _Graphs | None = graphs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._graphs is not None and self._graphs.in_captured_mode():
            return self._graphs.run(self, args, kwargs)
        # The caller may have made this the module's `forward`.
        return (self._module if self._module.forward == self._forward else self._forward)(*args, **kwargs)

    def backward_dw(self) -> None:
        """`halfstep.nn.backward_dw(module)`, as a third graph."""
        if self._graphs is None or not self._graphs.replay_weight_gradients():
            backward_dw(self._module)

    def reset(self) -> None:
        """Returns the graphs' memory to PyTorch's allocator. From then on, calls run the module eagerly."""
        self._graphs = None


class _Graphs:
    def __init__(self, module: nn.Module, signature: Signature, warmup: int) -> None:
        self._signature, self._layers = signature, dict(module.named_modules())
        self._device = _device_of(module, signature.inputs)
        self._passes = passes = Passes(module, signature, self._device)
        self._mode, self._autocast = self._current_mode(), self._current_autocast()
        self.calls, self.awaits_backward = 0, False
        self._refuse_hooks()
        if any(layer.deferred for layer in passes.matrices):
            raise RuntimeError("the module has deferred weight gradients: call backward_dw before capturing it")

        recorder, at_first = Recorder(self._device), holdings(module)
        tensors = (one.value for one in at_first if isinstance(one.value, Tensor))
        with recorder.rehearsing(tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)):
            for _ in range(warmup):
                self._rehearse()
            self._holdings = holdings(module)
            recorder.check(self._rehearse)
            if name := self._changed():
                raise ValueError(f"the module assigns {name} on every call, and a graph can only update it in place")
            self._forward = recorder.record(passes.forward)
            self._backward = recorder.record(passes.backward) if any(passes.differentiable) else None
            self._weight_gradients = recorder.record(passes.weight_gradients) if passes.deferred else None
        for layer in passes.matrices:  # a layer may have got its recipe on its first call
            if layer.amax is not None and not any(layer.amax is one.value for one in at_first):
                layer.amax[1] = 0
        # A setting that the forward pass writes itself is no assumption.
        its_own = {one.name for one in at_first if isinstance(one.value, CONSTANTS) and one.changed()}
        self._holdings = [one for one in self._holdings if one.name not in its_own or isinstance(one.value, Tensor)]

    def _rehearse(self) -> None:
        passes, inputs = self._passes, self._signature.inputs
        versions = [tensor._version for tensor in inputs]
        passes.forward()
        passes.check_outputs()
        if versions != [tensor._version for tensor in inputs]:
            raise ValueError("the module changes an argument in place, and a graph would change only its own copy")
        if any(passes.differentiable):
            passes.backward()
            passes.weight_gradients()

    def in_captured_mode(self) -> bool:
        return self._current_mode() == self._mode

    def run(self, owner: Captured, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs, passes = self._signature.tensors_of(args, kwargs), self._passes
        if (autocast := self._current_autocast()) != self._autocast:
            raise RuntimeError(f"the graph was captured with autocast {self._autocast}, and is called with {autocast}")
        if name := self._changed():
            raise RuntimeError(f"{name} was replaced, moved or changed after the capture: capture the module again")
        self._refuse_hooks()
        if any(one is own[-1] for layer, own in passes.deferred.items() for one in layer.deferred):
            raise RuntimeError("call backward_dw first: this call would overwrite what the deferred gradients need")
        return passes.result(_Replay.apply(owner, *inputs, *passes.parameters))

    def replay_forward(self, inputs: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], list[bool]]:
        for target, tensor in zip(self._signature.inputs, inputs, strict=False):
            target.copy_(tensor)
        self._forward()
        self.calls, self.awaits_backward = self.calls + 1, True
        return tuple(output.clone() for output in self._passes.outputs), self._passes.differentiable

    def replay_backward(self, upstream: tuple[Tensor, ...]) -> list[Tensor | None]:
        assert self._backward is not None
        self._passes.take_upstream(upstream)
        self._backward()
        self.awaits_backward = False
        for layer, waiting in self._passes.deferred.items():  # where the layer's own `backward_dw` finds them too
            layer.deferred += waiting
        return _copies(self._passes.gradients)

    @torch.no_grad()
    def replay_weight_gradients(self) -> bool:
        """Does nothing unless the graph holds just what is next in every layer's queue."""
        passes = self._passes
        if self._weight_gradients is None or any(
            [id(one) for one in layer.deferred[:1]] != [id(one) for one in passes.deferred.get(layer, [])[:1]]
            for layer in passes.matrices
        ):
            return False
        self._weight_gradients()
        for layer in passes.deferred:
            del layer.deferred[0]
        pairs = [pair for pair in zip(passes.parameters, passes.late_gradients, strict=True) if pair[1] is not None]
        if sums := [(parameter.grad, gradient) for parameter, gradient in pairs if parameter.grad is not None]:
            torch._foreach_add_(*zip(*sums, strict=True))
        fresh = {parameter: gradient for parameter, gradient in pairs if parameter.grad is None}
        for parameter, copy in zip(fresh, _copies(list(fresh.values())), strict=True):
            parameter.grad = copy
        return True

    def _changed(self) -> str | None:
        return next((one.name for one in self._holdings if one.changed()), None)

    def _refuse_hooks(self) -> None:
        for name, layer in self._layers.items():
            if is_watched(layer):
                raise RuntimeError(f"{name or 'the module'} has a hook, which a graph would not call")

    def _current_mode(self) -> list[bool]:
        return [torch.is_grad_enabled(), *(layer.training for layer in self._layers.values())]

    def _current_autocast(self) -> torch.dtype | str:
        kind = self._device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else "off"


class _Replay(torch.autograd.Function):
    """It reaches the graphs through their owner, so that an output that lives on does not outlast `reset`."""

    @staticmethod
    def forward(ctx: Any, owner: Captured, *tensors: Tensor) -> tuple[Tensor, ...]:
        graphs = owner._graphs
        assert graphs is not None
        outputs, differentiable = graphs.replay_forward(tensors)
        ctx.owner, ctx.call = owner, graphs.calls
        ctx.mark_non_differentiable(*(out for out, flows in zip(outputs, differentiable, strict=True) if not flows))
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        graphs = ctx.owner._graphs
        if graphs is None:
            raise RuntimeError("the graphs were reset between this forward pass and its backward pass")
        if ctx.call != graphs.calls:
            raise RuntimeError(
                "a later call has overwritten this one's activations: run each backward pass before the next call, "
                "or capture the module once for each call in flight"
            )
        if not graphs.awaits_backward or torch.is_grad_enabled():
            raise RuntimeError("a captured backward pass runs once for each call, and has no second derivative")
        return None, *graphs.replay_backward(upstream)


def _device_of(module: nn.Module, inputs: list[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in chain(inputs, module.parameters(), module.buffers())}
    if len(devices) != 1 or next(iter(devices)).type not in ("cuda", "cpu"):
        found = ", ".join(sorted(map(str, devices))) or "none"
        raise ValueError(f"the module and its arguments must be on one GPU, or on the CPU; their devices are {found}")
    return devices.pop()


def _copies(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Autograd would make the graph's own tensor the `.grad`. Multiplying by 1 copies them all in one launch."""
    present = [gradient for gradient in gradients if gradient is not None]
    copies = iter(torch._foreach_mul(present, 1) if present else ())
    return [None if gradient is None else next(copies) for gradient in gradients]
