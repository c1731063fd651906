import pytest
import torch

from appliance.config.errors import StartError
from appliance.config.parallel import ParallelConfig
from appliance.engine.kernel_choice import choose_kernels
from tests.support.engine import engine_config


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "the CPU"),
        ({"flags": {"quantization": "fp8"}}, "quantized"),
        ({"parallel": ParallelConfig(tp_size=2)}, "--tp-size"),
    ],
)
def test_determinism_is_refused_where_it_would_not_hold(tiny, options, cause):
    config = engine_config(tiny, is_deterministic=True, **options)
    with pytest.raises(StartError, match=f"does not work with {cause}"):
        choose_kernels(config, torch.bfloat16, torch.device("cpu"))
