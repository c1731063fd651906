"""How a layer declares its parameters: by their names in a checkpoint, with their sharding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from appliance.config.parallel import SINGLE_RANK, ParallelConfig
from appliance.config.quantization import WeightFormat
from appliance.config.sharding import Sharding, shard_shape
from appliance.kernels.host_memory import mapped_zeros


class Declaration(NamedTuple):
    """One tensor, as the checkpoint has it."""

    name: str
    shape: tuple[int, ...]
    sharding: Sharding | None = None  # With none, each rank holds all of it.
    expert: int | None = None  # The routed expert that it belongs to.


class Placement(NamedTuple):
    """What decides which ranks hold a parameter, and which part of it."""

    # The pipeline stage of this layer holds it. With none, the first stage does if it is sharded,
    # and otherwise rank 0.
    layer: int | None = None
    expert: int | None = None
    sharding: Sharding | None = None


class QuantizedModule(NamedTuple):
    """A linear module whose tensors a linear method converts as they are loaded."""

    name: str
    shape: tuple[int, int]  # [outputs, inputs]
    format: WeightFormat
    fused_with: str  # The first of the modules that run as one GEMM with it.
    is_dequantized: bool = False  # Its layer holds it in the model's dtype.


@dataclass(frozen=True, slots=True)
class Parameters:
    """One rank's parameters, seen from one module, whose name is the prefix of theirs.

    A parameter is allocated when it is declared, and never moves: loading and weight updates copy
    into it. Children add to the collections of their parent.
    """

    dtype: torch.dtype
    device: torch.device
    parallel: ParallelConfig = SINGLE_RANK
    prefix: str = ""
    layer: int | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    placements: dict[str, Placement] = field(default_factory=dict)
    # The tensors that each routed expert was declared with, by layer and expert.
    by_expert: dict[tuple[int | None, int], dict[str, Tensor]] = field(default_factory=dict)
    quantized_modules: dict[str, QuantizedModule] = field(default_factory=dict)
    on_host: list[Tensor] = field(default_factory=list)  # These take no GPU memory.
    # Each of these is called once, when the weights have been loaded.
    after_loading: list[Callable[[], None]] = field(default_factory=list)

    def child(self, name: str) -> Self:
        """Returns the parameters of a submodule."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def in_layer(self, index: int) -> Self:
        """Returns a view whose parameters belong to the decoder layer with this index."""
        return replace(self, layer=index)

    def add(
        self,
        name: str,
        *shape: int,
        sharding: Sharding | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Declares a tensor of the checkpoint's `shape`, and returns this rank's shard of it."""
        tensor = self._allocate(shard_shape(shape, sharding, self.parallel), dtype)
        self.register(Declaration(name, shape, sharding), tensor)
        return tensor

    def add_stacked(self, parts: Sequence[Declaration], dtype: torch.dtype | None = None) -> Tensor:
        """Declares several tensors, and returns this rank's shards of them as the rows of one."""
        shapes = [shard_shape(part.shape, part.sharding, self.parallel) for part in parts]
        num_rows = [shape[0] for shape in shapes]
        stacked = self._allocate((sum(num_rows), *shapes[0][1:]), dtype)
        for part, rows in zip(parts, stacked.split_with_sizes(num_rows), strict=True):
            self.register(part, rows)
        return stacked

    def register(self, declaration: Declaration, tensor: Tensor) -> None:
        """Declares a tensor that is already allocated."""
        name = self.prefix + declaration.name
        self.tensors[name] = tensor
        self.placements[name] = Placement(self.layer, declaration.expert, declaration.sharding)
        if declaration.expert is not None:
            self.by_expert.setdefault((self.layer, declaration.expert), {})[name] = tensor

    def allocate_on_host(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns a tensor that the device reads from host memory. The caller registers it."""
        self.on_host.append(mapped_zeros(shape, dtype, self.device))
        return self.on_host[-1]

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
