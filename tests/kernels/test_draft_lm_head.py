"""The 8-bit copy of the LM head, with which an MTP head drafts on a GPU."""

from types import SimpleNamespace

import pytest

from appliance.kernels import reference
from appliance.layers.draft_lm_head import DraftLMHead
from tests.kernels.states import ON_GPU, assert_near, randn

cuda = pytest.importorskip("appliance.kernels.cuda")


@pytest.mark.parametrize("kernels", [cuda, reference], ids=["cuda", "reference"])
def test_its_logits_are_near_the_heads(kernels, monkeypatch):
    monkeypatch.setattr("appliance.layers.draft_lm_head._ROWS_AT_ONCE", 50)
    weight = randn(*((5003, 4096) if ON_GPU else (130, 64)))
    weight[7] *= 30  # Each row has a scale of its own.
    weight[8] = 0
    head = DraftLMHead(SimpleNamespace(weight=weight, scale_and_cap=lambda x: x / 2), kernels)
    head.fill()
    hidden = randn(3, weight.shape[1])
    actual, expected = head.forward(hidden, None), reference.logits(hidden, weight) / 2
    assert_near(actual[:, 8:], expected[:, 8:], bound=0.02)
    assert not actual[:, 8].any()
