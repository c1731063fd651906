"""The calls to torch.distributed by which a rank takes part in a trainer's process group."""

import os
import time
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from appliance.protocol.weights import JoinGroup

_POLL_SECONDS = 0.0005
_POLLS_PER_PING = 500
_TRAINER_RANK = 0


class GroupMember:
    """One rank of a trainer's process group, which only receives. Its calls may block for ever."""

    def __init__(self, options: JoinGroup, device: torch.device) -> None:
        self._options = options
        self._device = device
        self._store: Any = None
        self._process_group: Any = None

    def join(self) -> None:
        dist: Any = torch.distributed  # Its stubs lack most of this.
        options = self._options
        timeout = timedelta(seconds=options.timeout_seconds)
        host = options.master_address.strip("[]")
        self._store = dist.TCPStore(
            host, options.master_port, options.world_size, is_master=False, timeout=timeout
        )
        # The prefixes that trainers and torch put on a group's keys. With others, both sides hang.
        store = self._store
        for prefix in options.name, f"{options.name}/", f"{self._device.type}/":
            store = dist.PrefixStore(prefix, store)
        if options.backend == "gloo":
            group_class = dist.ProcessGroupGloo
        else:
            # By default a lost peer makes torch end the process.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
            os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
            group_class = dist.ProcessGroupNCCL
        self._process_group = group_class(store, options.rank_offset, options.world_size, timeout)

    def receive(self, num_bytes: int) -> Tensor:
        """Receives one broadcast, as bytes. What a short one leaves unwritten reads as NaN."""
        data = torch.full((num_bytes,), 0xFF, dtype=torch.uint8, device=self._device)
        work = self._process_group.broadcast(data, _TRAINER_RANK)
        num_polls = 0
        while not work.is_completed():  # Neither backend is sure to notice a death inside a tensor.
            time.sleep(_POLL_SECONDS)
            num_polls += 1
            if num_polls % _POLLS_PER_PING == 0:
                self.ping()
        work.wait()
        return data

    def ping(self) -> None:
        """Raises an error if the trainer, which hosts the store, has gone."""
        self._store.num_keys()

    def close(self) -> None:
        if self._process_group and self._options.backend == "nccl":
            self._process_group.abort()
