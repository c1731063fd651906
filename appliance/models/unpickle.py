"""Converts a torch pickle: `python -m appliance.models.unpickle FILE.bin FILE.safetensors`.

Admin runs this as a subprocess, so that it needs no torch, and a hostile file cannot crash it.
"""

import sys

import torch
from safetensors.torch import save_file

from appliance.config.errors import first_line


def main(source: str, target: str) -> None:
    """Writes the tensors of `source` to `target`, or exits with the reason that it cannot."""
    try:
        tensors = torch.load(source, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler raises whatever it meets.
        is_code = "Unsupported global" in str(error)
        sys.exit("it holds more than tensors" if is_code else first_line(error)[:120])
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        sys.exit("it is not a mapping from names to tensors")
    if any(tensor.nbytes > tensor.untyped_storage().nbytes() for tensor in tensors.values()):
        sys.exit("a tensor is larger than its data")
    copies = {
        str(name): tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    save_file(copies, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
