"""Compiles Triton kernels for GPUs that need not be present, and prints what each one needs.

    python -m tests.kernels.compile_for_targets '100:attention mla *' '86:*'

An argument is a compute capability and a pattern for the names of the cases in `launches.py`.
Each line of the output is a JSON object for one compiled kernel.
"""

import json
import re
import sys
from fnmatch import fnmatchcase
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from appliance.kernels.cuda.pdl import supports_pdl
from appliance.kernels.cuda.target import major_capability
from tests.kernels.launches import cases

TRITON_RUN = triton.JITFunction.run


def choose_target(capability):
    """Makes Triton believe that it has a GPU of this compute capability."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps each device's kernels apart.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    supports_pdl.cache_clear()
    major_capability.cache_clear()


def compile_case(capability, name, launch):
    """Calls `launch`, and compiles and reports each kernel that it would have run."""

    def compile_only(kernel, *args, **options):
        compiled = TRITON_RUN(kernel, *args, **options | {"warmup": True})
        assert compiled.asm["cubin"]
        kernel_name = f"{kernel.fn.__module__}.{kernel.__name__}"
        callees = re.findall(r'tt\.call @"?(appliance\.[\w.]+?)__', compiled.asm["source"])
        report = {
            "triton": triton.__version__,
            "capability": capability,
            "case": name,
            "kernel": kernel.__name__,
            "shared_bytes": compiled.metadata.shared,
            "tensor_columns": compiled.metadata.tmem_size or 0,
            "functions": sorted({kernel_name, *callees}),
        }
        print(json.dumps(report), flush=True)

    triton.JITFunction.run = compile_only
    try:
        with torch.device("meta"):
            launch()
    except Exception as error:
        error.add_note(f"In the case {name!r}, for sm_{capability}")
        raise


def main():
    for argument in sys.argv[1:]:
        number, pattern = argument.split(":")
        capability = int(number)
        choose_target(capability)
        matching = [case for case in cases(capability) if fnmatchcase(case[0], pattern)]
        assert matching, f"no case matches {argument!r}"
        for name, launch in matching:
            compile_case(capability, name, launch)


if __name__ == "__main__":
    main()
