"""Staging of weight updates, their checksums, and the pickles of CUDA IPC handles."""

import os
import pickle
import sys
from types import ModuleType

import pytest
import torch

from appliance.config.quantization import WeightFormat
from appliance.kv_cache.manager import KVCacheManager
from appliance.layers.parameters import Parameters, QuantizedModule
from appliance.layers.quantization.fp8 import quantize_by_row
from appliance.models.weight_table import WeightTable
from appliance.protocol.commands import RefusedError
from appliance.runner.sleep import ReleasableMemory
from appliance.weight_sync import checksum, quantization, staging
from appliance.weight_sync.pickles import IpcHandle, read_pickle
from tests.support.rig import cache_pools


class Table(WeightTable):
    """A weight table of any tensors."""

    def __init__(self, table):
        super().__init__(Parameters(torch.float32, "cpu"))
        self.tensors = self.global_tensors = table

    def table_name(self, name):
        return name


@pytest.mark.parametrize("pages", [[], [3], [4, 1, 2]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_come_back_unchanged_from_pages_and_from_the_host(pages, dtype, monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_ELEMENTS", 70)
    shapes = {"a": (5, 33), "b": (7,), "c": (4, 32), "d": (1,)}
    table = {name: torch.zeros(shape, dtype=dtype) for name, shape in shapes.items()}
    kv = torch.zeros(2, 2, 6, 16, 1, 2, dtype=dtype)
    sent = {name: torch.randn(shape) for name, shape in shapes.items()}
    stage = staging.Staging(Table(table), kv)
    assert stage.pages_for([*table, "unknown"]) == 3
    stage.borrow(pages)
    for name, tensor in sent.items():
        stage.put(name, tensor)
    assert kv.any(dim=(0, 1, 3, 4, 5)).nonzero().flatten().tolist() == sorted(pages)
    for name, staged in stage.tensors.items():
        staged.write(table[name])
        assert torch.equal(table[name], sent[name].to(dtype))
        assert staged.checksum == checksum.tensor_checksum(table[name])


def fp8_table(shapes, dtype, device="cpu"):
    """A table of modules that are quantized as they load."""
    table = Table({})
    table.dtype = dtype
    table.device = torch.device(device)
    format_ = WeightFormat(method="fp8", quantize_on_load=True)
    for name, shape in shapes.items():
        table.params.quantized_modules[name] = QuantizedModule(name, shape, format_, name)
        table.tensors[f"{name}.weight"] = torch.zeros(shape, dtype=torch.uint8, device=device)
        table.tensors[f"{name}.scales"] = torch.zeros(shape[0], 1, device=device)
    return table


@pytest.mark.parametrize("num_pages", [0, 2, 8])
@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float16, torch.float8_e4m3fn])
def test_matrices_are_staged_as_fp8_and_leave_no_bytes_in_the_pool(
    num_pages, kv_dtype, monkeypatch
):
    monkeypatch.setattr(staging, "CHUNK_ELEMENTS", 70)
    monkeypatch.setattr(quantization, "CHUNK_ELEMENTS", 70)
    monkeypatch.setattr(quantization, "_BATCH_BYTES", 200)
    shapes = {"a": (5, 33), "b": (3, 100), "c": (9, 8)}
    table = fp8_table(shapes, torch.bfloat16)
    kv = torch.zeros(2, 2, 8, 16, 1, 2, dtype=kv_dtype)
    sent = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    stage = staging.Staging(table, kv)
    needed = {4: 3, 2: 4, 1: 6}[kv.itemsize]
    assert stage.pages_for(list(table.scales_names)) == needed
    assert stage.pages_for(list(table.tensors)) == needed
    stage.borrow(list(range(num_pages)))
    stage.put_all([(f"{name}.weight", tensor) for name, tensor in sent.items()])
    in_pool = [staged.cells is not None for staged in stage.tensors.values()]
    assert (any(in_pool), all(in_pool)) == (num_pages > 0, num_pages >= needed)
    for module, tensor in sent.items():
        for suffix, expected in quantize_by_row(tensor).items():
            name = f"{module}.{suffix}"
            stage.tensors[name].write(table.tensors[name])
            assert torch.equal(table.tensors[name], expected)
            assert stage.tensors[name].checksum == checksum.tensor_checksum(expected)
    assert stage.give_up_pages() == list(range(num_pages))
    assert not kv.view(torch.uint8).any()


def test_a_matrix_must_be_finite_in_the_models_dtype_though_it_is_held_in_fp8():
    table = fp8_table({"a": (2, 4), "b": (2, 4)}, torch.float16)
    largest = torch.full((2, 4), torch.finfo(torch.float16).max)
    stage = staging.Staging(table, torch.zeros(1, 2, 1, 16, 1, 2))
    with pytest.raises(RefusedError, match=r"b\.weight holds NaN or infinite"):
        stage.put_all([("a.weight", largest), ("b.weight", 2 * largest)])


def test_all_loans_together_leave_the_pages_of_the_longest_request():
    pool = KVCacheManager(cache_pools(100, {}), 0, None).full_attention
    num_lent = [len(pool.lend(count, num_kept=40)) for count in (61, 50, 11, 10, 1)]
    assert num_lent == [0, 50, 0, 10, 0]
    assert [len(pool.lend(count, num_kept=1)) for count in (16, 15)] == [0, 15]
    pool.check([])


def test_a_checksum_sees_each_bit_and_the_order():
    tensor = torch.randn(6, 8).bfloat16()
    variants = [tensor, tensor.flip(0), -tensor]
    for bit in range(tensor.nbytes * 8):
        variants.append(tensor.clone())
        variants[-1].view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    assert len(set(map(checksum.tensor_checksum, variants))) == len(variants)


def test_released_memory_is_freed_and_views_follow_it_back():
    fused = torch.randn(6, 4)
    views = [fused[:2], fused[2:]]
    before = fused.clone()
    memory = ReleasableMemory(weights=views, scratch=[])
    assert memory.release("weights") == 96
    assert fused.untyped_storage().nbytes() == 0
    memory.resume("weights")
    assert torch.equal(torch.cat(views), before)


class Call:
    """An object whose pickle calls a function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def sglang(monkeypatch):
    """Stand-ins under SGLang's names, so that pickle writes them as a trainer's would."""

    def define(module, name):
        for end in range(1, module.count(".") + 2):
            path = ".".join(module.split(".")[:end])
            monkeypatch.setitem(sys.modules, path, sys.modules.get(path) or ModuleType(path))
        made = type(name, (), {"__module__": module, "__init__": lambda s, **k: vars(s).update(k)})
        setattr(sys.modules[module], name, made)
        return made

    return (
        define("sglang.srt.utils.patch_torch", "_rebuild_cuda_tensor_modified"),
        define("sglang.srt.weight_sync.tensor_bucket", "FlattenedTensorMetadata"),
        define("sglang.srt.model_executor.model_runner", "LocalSerializedTensor"),
    )


def test_sglangs_pickles_are_read_through_the_allow_list_alone(sglang, tmp_path):
    rebuild, metadata, local = sglang
    a = torch.randn(3).bfloat16()
    b = torch.randn(2, 2)
    flat = torch.cat([a.view(torch.uint8), b.view(-1).view(torch.uint8)])

    def handle(tensor, **changes):
        fields = IpcHandle(
            tensor_class=torch.Tensor,
            shape=tensor.shape,
            strides=tensor.stride(),
            offset=0,
            storage_class=torch.storage.TypedStorage,
            dtype=tensor.dtype,
            device="uuid",
            memory=bytes(tensor.view(-1).view(torch.uint8)),
            storage_bytes=tensor.nbytes,
            storage_offset=0,
            requires_grad=False,
            counter=b"/torch_1_2_0",
            counter_offset=0,
            event=b"",
            has_event=False,
        )
        return Call(rebuild, *fields._replace(**changes))

    def bucket(end=22):
        entries = [("a", a, 0, 6), ("b", b, 6, end)]
        described = [
            metadata(name=n, shape=t.shape, dtype=t.dtype, start_idx=i, end_idx=j)
            for n, t, i, j in entries
        ]
        return {"flattened_tensor": handle(flat), "metadata": described}

    def read(value):
        def open_handle(found):
            return torch.frombuffer(bytearray(found.memory), dtype=found.dtype).view(found.shape)

        return {
            name: tensor.tolist() for name, tensor in read_pickle(pickle.dumps(value), open_handle)
        }

    nested = [("a", handle(a)), ("b", local(values=[pickle.dumps(handle(b))]))]
    assert read(bucket()) == read(nested) == {"a": a.tolist(), "b": b.tolist()}
    assert read({"flattened_tensor": None, "metadata": []}) == {}
    code = Call(os.mkdir, str(tmp_path / "ran"))
    for cause, value in [
        ("not allowed", code),
        ("not allowed", [("a", local(values=[pickle.dumps(code)]))]),
        ("not allowed", [("a", a)]),  # torch.storage._load_from_bytes
        ("outside its bucket", bucket(end=99)),
        ("do not make", bucket(end=18)),
        ("outside its storage", [("a", handle(a, offset=1))]),
        ("not a shape", [("a", handle(a, strides=(-1,)))]),
        ("counter", [("a", handle(a, counter=b"/quotas"))]),
        ("cannot be used", [("a", Call(torch.Tensor))]),
        ("cannot be used", 5),
    ]:
        with pytest.raises(RefusedError, match=cause):
            read(value)
    assert not (tmp_path / "ran").exists()
