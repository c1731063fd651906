"""The terms in which a layer declares its linear modules."""

from typing import NamedTuple

from appliance.config.sharding import RankGroup, Section, Sharding, split


class LinearModule(NamedTuple):
    """One linear module of a checkpoint, whose weight is [output_size, input_size]."""

    name: str
    input_size: int
    output_size: int
    sharding: Sharding | None = None
    expert: int | None = None  # The routed expert that it belongs to.

    @property
    def shape(self) -> tuple[int, int]:
        return self.output_size, self.input_size

    @property
    def output_sharding(self) -> Sharding | None:
        """The sharding, if the module is column-parallel."""
        return self.sharding if self.sharding and self.sharding.dim == 0 else None

    @property
    def input_sharding(self) -> Sharding | None:
        """The sharding, if the module is row-parallel."""
        return self.sharding if self.sharding and self.sharding.dim == 1 else None


class LinearSpec(NamedTuple):
    """Linear modules with the same input, which run as one GEMM."""

    modules: tuple[LinearModule, ...]
    bias: bool = False


def column_parallel(
    name: str, group: RankGroup, input_size: int, *outputs: Section
) -> LinearModule:
    """Declares a module of which each rank computes a part of the outputs."""
    output_size = sum(section.size for section in outputs)
    return LinearModule(name, input_size, output_size, Sharding(group, 0, outputs))


def row_parallel(name: str, group: RankGroup, input_size: int, output_size: int) -> LinearModule:
    """Declares a module of which each rank takes a part of the inputs. An all-reduce follows."""
    return LinearModule(name, input_size, output_size, split(group, input_size, dim=1))
