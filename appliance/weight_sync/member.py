"""A rank in a trainer's broadcast group."""

import os
import time
from datetime import timedelta
from itertools import count
from typing import Any

import torch
from torch import Tensor

from appliance.protocol.weights import JoinGroup

_POLL_SECONDS, _POLLS_PER_PING = 0.0005, 500


class Member:
    def __init__(self, order: JoinGroup, device: torch.device) -> None:
        self._order = order
        self._device = device
        self._store: Any = None
        self._group: Any = None

    def join(self) -> None:
        order, timeout = self._order, timedelta(seconds=self._order.timeout_seconds)
        dist: Any = torch.distributed  # Its stubs lack most of this.
        address = order.master_address.strip("[]")
        store = self._store = dist.TCPStore(
            address, order.master_port, order.world_size, is_master=False, timeout=timeout
        )
        # The prefixes that trainers and torch put on a group's keys. With others, both sides hang.
        prefixed = store
        for prefix in order.name, f"{order.name}/", f"{self._device.type}/":
            prefixed = dist.PrefixStore(prefix, prefixed)
        place = prefixed, order.rank_offset, order.world_size
        if order.backend == "gloo":
            self._group = dist.ProcessGroupGloo(*place, timeout)
        else:
            # By default a lost peer makes torch end the process.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
            os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
            self._group = dist.ProcessGroupNCCL(*place, timeout)

    def receive(self, size: int) -> Tensor:
        """One broadcast's bytes. What a short one leaves unwritten reads as NaN."""
        data = torch.full((size,), 0xFF, dtype=torch.uint8, device=self._device)
        work = self._group.broadcast(data, 0)
        polls = count(1)
        while not work.is_completed():  # Neither backend is sure to notice a death inside a tensor.
            time.sleep(_POLL_SECONDS)
            if not next(polls) % _POLLS_PER_PING:
                self.ping()
        work.wait()
        return data

    def ping(self) -> None:
        """Raises once the trainer, which hosts the store, has gone."""
        self._store.num_keys()

    def close(self) -> None:
        if self._group and self._order.backend == "nccl":
            self._group.abort()
