"""Logprobs of chosen tokens and of their likeliest rivals."""

import math

from torch import Tensor

from appliance.protocol.output import Score
from appliance.runner.transfer import download


class PendingScores:
    """Computed on the device at once, and read after the step's fence."""

    def __init__(self, logits: Tensor, chosen: Tensor, tops: list[int], sampled_ids: int) -> None:
        logprobs = logits.log_softmax(dim=1).nan_to_num_(nan=math.nan)  # JSON has no -Infinity.
        top = logprobs[:, :sampled_ids].topk(min(max(tops), sampled_ids), dim=1)
        self._tops = tops
        self._chosen = download(logprobs.gather(1, chosen.clamp(min=0).long()[:, None])[:, 0])
        self._top_ids = download(top.indices)
        self._top_logprobs = download(top.values)

    def read(self) -> list[Score]:
        columns = self._chosen.tolist(), self._top_ids.tolist(), self._top_logprobs.tolist()
        return [
            Score(logprob, ids[:top], logprobs[:top])
            for logprob, ids, logprobs, top in zip(*columns, self._tops, strict=True)
        ]
