"""A trainer in a process of its own: `Trainer` sends it one line of JSON for each thing to do."""

import json
import os
import subprocess
import sys
import threading
import time
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

from tests.support.models import Reference
from tests.support.server import ROOT, environment, free_port

HUGE = 30_000_000  # The floats of a tensor that takes long enough to die in.


class Trainer:
    """The test's handle on the trainer's process, which runs the methods of `Actions`."""

    def __init__(self, model):
        self.port = free_port()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.trainer", str(model)],
            cwd=ROOT,
            env=environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def start(self, action, **fields):
        """Starts an action. `result` waits for it."""
        print(json.dumps([action, fields]), file=self.process.stdin, flush=True)

    def result(self):
        return json.loads(self.process.stdout.readline())

    def call(self, action, **fields):
        self.start(action, **fields)
        return self.result()

    def join_body(self, name, **more):
        """The body of the call that makes a server join."""
        fields = {"master_address": "127.0.0.1", "master_port": self.port, "backend": "gloo"}
        return fields | {"rank_offset": 1, "world_size": 2, "group_name": name} | more

    def join(self, http, name, **more):
        self.call("describe")  # Its start must not count against the join's timeout.
        self.port = free_port()
        self.start("join", name=name, port=self.port, size=more.get("world_size", 2))
        response = http.post("/init_weights_update_group", json=self.join_body(name, **more))
        assert response.json()["success"], response.text
        self.result()

    def push(self, http, group, names, fault=None, **fields):
        """Sends one bucket: the HTTP call and the broadcasts, side by side."""
        shapes = self.call("describe")
        self.start("send", group=group, names=names, fault=fault, flat="load_format" in fields)
        body = {"names": names, "dtypes": ["float32"] * len(names), "group_name": group}
        body |= {"shapes": [shapes[name] for name in names], "flush_cache": False}
        response = http.post("/update_weights_from_distributed", json=body | fields)
        if fault not in ("die", "die inside", "too long"):
            assert self.result() == "sent"  # It was not left hanging.
        return response


class Actions:
    """What the trainer's process can be told to do."""

    def __init__(self, folder):
        self._reference = Reference(folder)
        self._tensors = self._reference.model.state_dict()
        self._groups = {}
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def describe(self):
        return {name: list(tensor.shape) for name, tensor in self._tensors.items()}

    def logprobs(self, tokens):
        return self._reference.logprobs(tokens).tolist()

    def values(self, name):
        return self._tensors[name][:2].tolist()

    def join(self, name, port, size=2):
        """Makes a group beside the default one, as trainers do."""
        timeout = timedelta(seconds=60)
        rendezvous = dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, size, timeout=timeout)
        store, rank, size = next(rendezvous)
        store = dist.PrefixStore(name, store)
        group, _ = _new_process_group_helper(
            size, rank, [], dist.Backend("gloo"), store, name, timeout=timeout
        )
        _world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
        self._groups[name] = group

    def train(self, seed):
        model = self._reference.model
        torch.manual_seed(seed)
        batch = torch.randint(3, 300, (2, 16))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def send(self, group, names, fault, flat):
        """Broadcasts tensors, one by one or as one flattened bucket, and with any fault."""
        values = [self._tensors[name].clone() for name in names]
        if fault == "nan":
            values[0].view(-1)[-1] = torch.nan
        if fault == "too long":
            values[0] = values[0].repeat(2, 1)
        if fault == "too short":
            values[0] = values[0][:1]
        if fault == "die inside":
            values[-1] = torch.zeros(HUGE)
            threading.Thread(target=die_inside_tensor).start()
        if flat:
            values = [torch.cat([value.view(-1).view(torch.uint8) for value in values])]
        for value in values:
            dist.broadcast(value, 0, group=self._groups[group])
            if fault == "die":
                os._exit(1)
        return "sent"


def die_inside_tensor():
    """Exits once a megabyte more has crossed the loopback, which is not all of the tensor."""
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    while psutil.net_io_counters(pernic=True)["lo"].bytes_sent < before + 2**20:
        time.sleep(0.0001)
    os._exit(1)


def main(folder):
    actions = Actions(folder)
    for line in sys.stdin:
        action, fields = json.loads(line)
        print(json.dumps(getattr(actions, action)(**fields)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
