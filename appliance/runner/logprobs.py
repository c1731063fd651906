"""Logprobs: of the chosen tokens, of the likeliest ones, and of those that a request names."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from appliance.kernels.download import download
from appliance.kernels.upload import upload
from appliance.protocol.output import TokenLogprobs
from appliance.protocol.request import LogprobOptions

_ALIGNMENT = 8


class PendingLogprobs:
    """The logprobs of some positions. They are launched at once, and read after the fence."""

    def __init__(
        self, logits: Tensor, chosen: Tensor, options: list[LogprobOptions], sampled_ids: int
    ) -> None:
        """Each of the first three has an entry for each position."""
        # Unaligned, the order of a row's sum would depend on its address.
        if num_missing := -logits.shape[1] % _ALIGNMENT:
            logits = pad(logits, (0, num_missing), value=-math.inf)
        logprobs = logits.log_softmax(dim=1).nan_to_num_(nan=math.nan)  # JSON has no -Infinity.
        max_top = max(each.top for each in options)
        top = logprobs[:, :sampled_ids].topk(min(max_top, sampled_ids), dim=1)
        self._options = options
        chosen_logprobs = logprobs.gather(1, chosen.clamp(min=0).long()[:, None])
        self._chosen = download(chosen_logprobs[:, 0])
        self._ranks: Tensor | None = None
        if any(each.with_ranks for each in options):
            is_likelier = logprobs[:, :sampled_ids] > chosen_logprobs
            self._ranks = download(1 + is_likelier.sum(1, dtype=torch.int32))
        self._top_ids = download(top.indices)
        self._top_logprobs = download(top.values)
        self._requested: Tensor | None = None
        if max_ids := max(len(each.ids) for each in options):
            ids = [each.ids + (0,) * (max_ids - len(each.ids)) for each in options]
            self._requested = download(logprobs.gather(1, upload(ids, logits.device, np.int64)))

    def read(self) -> list[TokenLogprobs]:
        columns = zip(
            self._options,
            self._chosen.tolist(),
            self._top_ids.tolist(),
            self._top_logprobs.tolist(),
            [[]] * len(self._options) if self._requested is None else self._requested.tolist(),
            [0] * len(self._options) if self._ranks is None else self._ranks.tolist(),
            strict=True,
        )
        return [
            TokenLogprobs(
                logprob,
                top_ids[: options.top],
                top_logprobs[: options.top],
                requested[: len(options.ids)],
                rank if options.with_ranks else 0,
            )
            for options, logprob, top_ids, top_logprobs, requested, rank in columns
        ]
