"""Records functions as CUDA graphs. On the CPU, which has none, a replay calls the function again."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

Work = Callable[[], None]


class Recorder:
    """Its graphs share one pool: replaying one may overwrite whatever a later one has left there."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._cuda = device, device.type == "cuda"
        self._pool = torch.cuda.graph_pool_handle() if self._cuda else None

    @contextmanager
    def rehearsing(self, state: Iterable[Tensor]) -> Iterator[None]:
        """For warming up and recording. Afterwards `state` and the random generators are as they were."""
        kept = [(tensor.data, tensor.detach().clone()) for tensor in state]
        try:
            with torch.random.fork_rng([self._device] if self._cuda else []), self._aside():
                yield
        finally:
            for tensor, before in kept:
                if not torch.equal(tensor, before):  # a constant may be a view that cannot be written
                    tensor.copy_(before)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Autograd ties a leaf to the stream that first used it, so warm-up and recording share theirs."""
        if not self._cuda:
            yield
            return
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(_side_stream(self._device)):
            try:
                yield
            finally:
                torch.cuda.synchronize()

    def check(self, work: Work) -> None:
        """Runs `work`, and fails where it waits for the GPU. While recording, that would spoil the CUDA context."""
        if not self._cuda:
            return work()
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # PyTorch calls the mode a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise ValueError("a CUDA graph cannot hold code that waits for the GPU, as .item() does") from error
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def record(self, work: Work) -> Work:
        """Returns the replay, which owns the graph. The tensors that `work` has stored are rewritten by each replay."""
        if not self._cuda:
            work()
            return work
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting an older graph would end the recording
        # PyTorch keeps cuBLAS's workspace for the stream. The graph needs one in its own pool, which goes with it.
        torch._C._cuda_clearCublasWorkspaces()
        try:
            # Other threads, such as a data loader's, may go on using CUDA.
            with torch.cuda.graph(graph, self._pool, _side_stream(self._device), capture_error_mode="thread_local"):
                work()
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if collecting:
                gc.enable()
        return graph.replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
