"""Logprobs of chosen tokens, of their likeliest rivals, and of those that a request names."""

import math

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from appliance.kernels.download import download
from appliance.kernels.upload import upload
from appliance.protocol.output import TokenLogprobs
from appliance.protocol.request import LogprobOptions


class PendingLogprobs:
    """Computed on the device at once, and read after the step's fence."""

    def __init__(
        self,
        logits: Tensor,
        chosen: Tensor,
        logprob_options: list[LogprobOptions],
        sampled_ids: int,
    ) -> None:
        if odd := -logits.shape[1] % 8:  # Or the order of a row's sum would depend on its address.
            logits = pad(logits, (0, odd), value=-math.inf)
        logprobs = logits.log_softmax(dim=1).nan_to_num_(nan=math.nan)  # JSON has no -Infinity.
        most = max(logprob_options.top for logprob_options in logprob_options)
        top = logprobs[:, :sampled_ids].topk(min(most, sampled_ids), dim=1)
        self._scorings = logprob_options
        self._chosen = download(logprobs.gather(1, chosen.clamp(min=0).long()[:, None])[:, 0])
        self._top_ids = download(top.indices)
        self._top_logprobs = download(top.values)
        self._asked: Tensor | None = None
        if width := max(len(logprob_options.ids) for logprob_options in logprob_options):
            ids = [
                logprob_options.ids + (0,) * (width - len(logprob_options.ids))
                for logprob_options in logprob_options
            ]
            self._asked = download(logprobs.gather(1, upload(ids, logits.device, np.int64)))

    def read(self) -> list[TokenLogprobs]:
        columns = self._chosen.tolist(), self._top_ids.tolist(), self._top_logprobs.tolist()
        named = [[]] * len(self._scorings) if self._asked is None else self._asked.tolist()
        return [
            TokenLogprobs(
                logprob, ids[: wanted.top], logprobs[: wanted.top], asked[: len(wanted.ids)]
            )
            for logprob, ids, logprobs, asked, wanted in zip(
                *columns, named, self._scorings, strict=True
            )
        ]
