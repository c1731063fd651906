"""Logprobs: of the chosen tokens, of the likeliest ones, and of those that a request names."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from appliance.kernels.download import download
from appliance.kernels.interface import LOGIT_GROUP, Kernels
from appliance.kernels.upload import upload
from appliance.protocol.output import TokenLogprobs
from appliance.protocol.request import LogprobOptions


class Positions(NamedTuple):
    """The rows of logits whose logprobs are wanted. The other lists have an entry for each."""

    rows: list[int]
    temperatures: list[float]
    options: list[LogprobOptions]


class PendingLogprobs:
    """The logprobs of some positions. They are launched at once, and read after the fence.

    One kernel reads the logits. After it, only those that are reported are normalized.
    """

    def __init__(
        self,
        kernels: Kernels,
        logits: Tensor,
        chosen: Tensor,
        positions: Positions,
        sampled_ids: int,
    ) -> None:
        """`chosen` has a token for each row of `logits`."""
        device = logits.device
        self._options = options = positions.options
        rows = upload(positions.rows, device, np.int64)[:, None]
        temperatures = upload(positions.temperatures, device, np.float32)[:, None]
        stats = kernels.softmax_stats(logits, rows, temperatures, sampled_ids)
        sampled_logits = logits[:, :sampled_ids]

        # The columns are the chosen token, the likeliest ones, and the named ones.
        values = chosen_logits = logits[rows, chosen[rows].clamp_(min=0)]
        self._max_top = min(max(each.top for each in options), sampled_ids)
        self._top_ids: Tensor | None = None
        if self._max_top:
            top_logits, top_ids = _top_k(sampled_logits, rows, stats.group_maxes, self._max_top)
            values = torch.cat([values, top_logits], dim=1)
            self._top_ids = download(top_ids)
        if max_ids := max(len(each.ids) for each in options):
            ids = [each.ids + (0,) * (max_ids - len(each.ids)) for each in options]
            values = torch.cat([values, logits[rows, upload(ids, device, np.int64)]], dim=1)
        logprobs = (values - stats.maxes).div_(temperatures).sub_(stats.log_sums)
        self._logprobs = download(logprobs.nan_to_num_(nan=math.nan))  # JSON has no -Infinity.

        self._ranks: Tensor | None = None
        if any(each.with_ranks for each in options):
            is_likelier = sampled_logits[rows[:, 0]] > chosen_logits
            self._ranks = download(1 + is_likelier.sum(1, dtype=torch.int32))

    def read(self) -> list[TokenLogprobs]:
        num_positions = len(self._options)
        first_named = 1 + self._max_top
        columns = zip(
            self._options,
            self._logprobs.tolist(),
            [[]] * num_positions if self._top_ids is None else self._top_ids.tolist(),
            [0] * num_positions if self._ranks is None else self._ranks.tolist(),
            strict=True,
        )
        return [
            TokenLogprobs(
                logprobs[0],
                top_ids[: options.top],
                logprobs[1 : min(1 + options.top, first_named)],
                logprobs[first_named : first_named + len(options.ids)],
                rank if options.with_ranks else 0,
            )
            for options, logprobs, top_ids, rank in columns
        ]


def _top_k(logits: Tensor, rows: Tensor, group_maxes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the largest logits of some rows and their ids. They lie in the k largest groups."""
    vocab_size = logits.shape[1]
    groups = group_maxes.topk(min(k, group_maxes.shape[1]), dim=1).indices
    offsets = torch.arange(LOGIT_GROUP, device=logits.device)
    ids = torch.add(offsets, groups[:, :, None], alpha=LOGIT_GROUP).flatten(1)
    # A banned token must still come before a column that is past the vocabulary.
    candidates = logits[rows, ids.clamp(max=vocab_size - 1)].clamp_(min=torch.finfo().min)
    top = candidates.masked_fill_(ids >= vocab_size, -math.inf).topk(k, dim=1)
    top_ids = ids.gather(1, top.indices)
    return logits[rows, top_ids], top_ids
