"""Runs a function of torch a slice at a time, so that the engine's steps can run in between."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

_QUERY_MULTIPLE = 256  # Attention is split by queries. Fewer would leave a GPU's cores idle.
# What a GPU takes, in FLOPs of a GEMM, for a FLOP of a tower's attention and a byte of any result.
_GPU_ATTENTION_COST = 3
_GPU_BYTE_COST = 500
_ATTENTION = F.scaled_dot_product_attention
# Not cuDNN's, which stalls the host to build a plan for each new size of image.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_WEIGHTED = (F.linear, F.conv1d, F.conv2d, F.conv3d)


@dataclass
class Budget:
    """What a slice may still spend: the device's arithmetic, and the host's launches."""

    flops: int
    operations: int

    @property
    def is_spent(self) -> bool:
        return self.flops <= 0 or self.operations <= 0


class _CancelledError(BaseException):
    """Unwinds a call whose result nobody wants."""


class CallThread:
    """Runs calls one after the other. It lasts, since torch caches cuDNN's plans by thread."""

    def __init__(self) -> None:
        self.calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=self._run, name="tower", daemon=True).start()

    def _run(self) -> None:
        while True:
            self.calls.get()()


class SlicedCall:
    """A coroutine on a thread, since the code of `transformers` cannot yield.

    The thread runs only while `advance` waits for it, and on the caller's CUDA stream. So nothing
    runs concurrently.
    """

    def __init__(
        self, function: Callable[[], Tensor], device: torch.device, thread: CallThread
    ) -> None:
        self.result: Tensor | None = None
        self._function = function
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._error: BaseException | None = None
        self._is_cancelled = False
        self._meter = _Meter(self._pause)
        self._resumed = threading.Semaphore(0)
        self._paused = threading.Semaphore(0)
        thread.calls.put(self._run)

    def advance(self, budget: Budget) -> None:
        """Goes on until the call ends or the budget is spent."""
        self._meter.budget = budget
        self._resumed.release()
        self._paused.acquire()
        if self._error:
            raise self._error

    def cancel(self) -> None:
        """Ends an unfinished call, and frees what it holds."""
        self._is_cancelled = True
        self.advance(Budget(0, 0))

    def _run(self) -> None:
        try:
            self._wait_for_turn()
            stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
            with stream, torch.no_grad(), self._meter:
                self.result = self._function()
        except _CancelledError:
            pass
        except BaseException as error:
            self._error = error
        del self._function  # It holds the input.
        self._paused.release()

    def _pause(self) -> None:
        self._paused.release()
        self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        self._resumed.acquire()
        if self._is_cancelled:
            raise _CancelledError


class _Meter(TorchFunctionMode):
    """Counts the work of torch's calls, and pauses before the first that is past the budget."""

    def __init__(self, pause: Callable[[], None]) -> None:
        super().__init__()
        self.budget = Budget(0, 0)
        self._pause = pause

    def __torch_function__(
        self,
        function: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is _ATTENTION:
            return self._attend(*args, **kwargs or {})
        self._pause_if_spent()
        result = function(*args, **kwargs or {})
        self.budget.operations -= isinstance(result, Tensor)
        if function in _WEIGHTED:
            self.budget.flops -= 2 * result.numel() * math.prod(args[1].shape[1:])
        elif isinstance(result, Tensor) and result.is_cuda and result._base is None:
            self.budget.flops -= _GPU_BYTE_COST * result.nbytes
        return result

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """One layer's attention over a large image is more work than many steps."""
        num_queries = query.shape[-2]
        query_flops = 4 * query.numel() // num_queries * key.shape[-2]
        query_flops *= _GPU_ATTENTION_COST if query.is_cuda else 1
        outputs = []
        start = 0
        while start < num_queries:
            self._pause_if_spent()
            size = max(int(self.budget.flops / query_flops / _QUERY_MULTIPLE), 1) * _QUERY_MULTIPLE
            rows = slice(start, num_queries if options.get("is_causal") else start + size)
            has_rows = attn_mask is not None and attn_mask.shape[-2] > 1
            mask = attn_mask[..., rows, :] if attn_mask is not None and has_rows else attn_mask
            with sdpa_kernel(_ATTENTION_BACKENDS):
                outputs.append(
                    F.scaled_dot_product_attention(query[..., rows, :], key, value, mask, **options)
                )
            self.budget.flops -= outputs[-1].shape[-2] * query_flops
            self.budget.operations -= 1
            start = rows.stop
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -2)

    def _pause_if_spent(self) -> None:
        if self.budget.is_spent:
            self._pause()
