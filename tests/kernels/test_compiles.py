"""Every Triton kernel compiles for each GPU that we support, and fits in it."""

import ast
import json
import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT, environment

triton = pytest.importorskip("triton")

# The shared memory that one block can opt in to, by compute capability, from CUDA's guide.
SHARED_BYTES = {
    80: 163 << 10,  # A100
    86: 99 << 10,  # A10, RTX 30
    89: 99 << 10,  # L4, L40, RTX 40
    90: 227 << 10,  # H100, H200
    100: 227 << 10,  # B200
    120: 99 << 10,  # RTX 50, RTX PRO 6000
}
TENSOR_COLUMNS = {100: 512}  # The others have no tensor memory.
HOPPER_MODULES = "gemm", "small_gemm", "hopper_prefill", "prefill_merge"
# Patterns of cases. Together they reach every kernel and every target.
SAMPLE = {
    80: [
        "attention 96 bf16 bf16 shared",
        "quantized w8a16-fp8 bf16 8192",
        "norms bf16",
        "packed_attention bf16",
        "indexed bf16 plain",
        "prepare_inputs",
        "drafts",
    ],
    86: ["attention mla bf16 bf16 prefill", "moe plain bf16 8192", "lora bf16 64", "sample"],
    89: [
        "attention 512 bf16 bf16 prefill",
        "attention 128 bf16 e4m3 store",
        "attention 128 bf16 e4m3 decode",
        "select_experts",
    ],
    90: [
        "attention mla bf16 bf16 prefill",
        "attention 128 bf16 bf16 decode",
        "attention 256-capped bf16 bf16 prefill",
        "gemm bf16 3x2048x3072 plain",
        "gemm bf16 8192x* gated",
        "deterministic bf16 3x8192 gated",
        "quantized fp8-block bf16 1",
        "quantized fp8 bf16 8",
        "quantized int8-static bf16 1",
        "quantized int4 bf16 16",
        "moe fp8-block bf16 64",
        "recurrent delta bf16",
        "small gemm bf16 2x28672 1",
        "attention 64 bf16 bf16 prefill",
        "staging bf16",
    ],
    100: ["attention mla bf16 bf16 prefill", "attention 256 bf16 bf16 prefill"],
    120: ["attention 64-sinks bf16 bf16 decode", "moe mxfp4 bf16 1", "gemv fp16"],
}


def compile_cases(patterns, **variables):
    """Returns a report on each kernel that the cases launch. `patterns` are by capability."""
    arguments = [
        f"{target}:{pattern}"
        for target, target_patterns in patterns.items()
        for pattern in target_patterns
    ]
    process = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for_targets", *arguments],
        cwd=ROOT,
        env=environment(CUDA_VISIBLE_DEVICES="", **variables),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def too_large(reports):
    """Describes each kernel that needs more shared or tensor memory than its target has."""
    message = "sm_{capability}, {case}: {kernel} takes {shared_bytes} B, {tensor_columns} columns"
    return [
        message.format(**report)
        for report in reports
        if report["shared_bytes"] > SHARED_BYTES[report["capability"]]
        or report["tensor_columns"] > TENSOR_COLUMNS.get(report["capability"], 0)
    ]


def never_compiled(reports):
    """Returns the Triton functions in the source that no compiled kernel is or calls."""
    defined = set()
    for path in (ROOT / "appliance").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            decorators = map(ast.unparse, getattr(node, "decorator_list", ()))
            if any(re.match(r"(triton\.|gluon\.)?jit\b", decorator) for decorator in decorators):
                defined.add(f"{module}.{node.name}")
    compiled = {name for report in reports for name in report["functions"]}
    assert compiled <= defined
    return defined - compiled


@pytest.fixture(scope="module", params=["image", "installed"])
def compiler(request, tmp_path_factory):
    """A version of Triton and the variables that choose it. Each needs other amounts of memory."""
    if request.param == "installed":
        return triton.__version__, {}
    pins = (ROOT / "ops/container/constraints-gpu.txt").read_text()
    (version,) = set(re.findall(r"^triton==([^\s;]+)", pins, re.MULTILINE))
    folder = tmp_path_factory.mktemp("triton")
    install = ["pip", "install", "--quiet", "--no-deps", "--target", folder, f"triton=={version}"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return version, {"PYTHONPATH": str(folder)}


def test_a_sample_with_every_kernel_compiles_and_fits():
    reports = compile_cases(SAMPLE)
    assert too_large(reports) == []
    assert never_compiled(reports) == set()


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("capability", SHARED_BYTES, ids="sm_{}".format)
def test_every_tuning_compiles_and_fits(compiler, capability):
    version, variables = compiler
    reports = compile_cases({capability: ["*"]}, **variables)
    assert {report["triton"] for report in reports} == {version}
    assert too_large(reports) == []
    missing = never_compiled(reports)
    if capability != 90:
        missing.remove("appliance.kernels.cuda.gemm_tile._wait_for_wgmma")
    if capability < 89:  # It has no FP8 activations.
        for name in "_dot_fp8_chunks", "_to_float16_pairs", "_add_pairs":
            missing.remove(f"appliance.kernels.cuda.quantized.gemv.{name}")
    missing_modules = {name.rpartition(".")[0] for name in missing}
    hopper_only = {f"appliance.kernels.cuda.{name}" for name in HOPPER_MODULES}
    assert missing_modules == (set() if capability == 90 else hopper_only)
