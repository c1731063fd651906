"""A trainer in a process of its own: `Trainer` sends it one line of JSON for each thing to do."""

import json
import os
import subprocess
import sys
import threading
import time
from datetime import timedelta

import psutil

from tests.support.server import ROOT, environment, free_port


class Trainer:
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

    def tell(self, action, **fields):
        print(json.dumps([action, fields]), file=self.process.stdin, flush=True)

    def answer(self):
        return json.loads(self.process.stdout.readline())

    def do(self, action, **fields):
        self.tell(action, **fields)
        return self.answer()

    def group(self, name, **more):
        fields = {"master_address": "127.0.0.1", "master_port": self.port, "backend": "gloo"}
        return fields | {"rank_offset": 1, "world_size": 2, "group_name": name} | more

    def join(self, http, name, **more):
        self.do("describe")
        self.port = free_port()
        self.tell("join", name=name, port=self.port, size=more.get("world_size", 2))
        response = http.post("/init_weights_update_group", json=self.group(name, **more))
        assert response.json()["success"], response.text
        self.answer()

    def push(self, http, group, names, fault=None, **fields):
        """One bucket: the call and the broadcasts, side by side."""
        shapes = self.do("describe")
        self.tell("send", group=group, names=names, fault=fault, flat="load_format" in fields)
        body = {"names": names, "dtypes": ["float32"] * len(names), "group_name": group}
        body |= {"shapes": [shapes[name] for name in names], "flush_cache": False}
        response = http.post("/update_weights_from_distributed", json=body | fields)
        if fault not in ("die", "die inside", "too long"):
            assert self.answer() == "sent"  # It was not left hanging.
        return response


def main(folder):
    import torch
    import torch.distributed as dist
    from torch.distributed.distributed_c10d import _new_process_group_helper, _world

    from tests.support.models import Reference

    reference, groups = Reference(folder), {}
    tensors = reference.model.state_dict()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def join(name, port, size=2):
        timeout = timedelta(seconds=60)
        store, rank, size = next(
            dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, size, timeout=timeout)
        )
        groups[name], _ = _new_process_group_helper(
            size,
            rank,
            [],
            dist.Backend("gloo"),
            dist.PrefixStore(name, store),
            name,
            timeout=timeout,
        )
        _world.pg_group_ranks[groups[name]] = {rank: rank for rank in range(size)}

    def train(seed):
        torch.manual_seed(seed)
        batch = torch.randint(3, 300, (2, 16))
        optimizer = torch.optim.SGD(reference.model.parameters(), lr=0.3)
        reference.model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def die_inside():
        """As soon as a megabyte more has crossed the loopback, which is not all of the tensor."""
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        while psutil.net_io_counters(pernic=True)["lo"].bytes_sent < before + 2**20:
            time.sleep(0.0001)
        os._exit(1)

    def send(group, names, fault, flat):
        values = [tensors[name].clone() for name in names]
        if fault == "nan":
            values[0].view(-1)[-1] = torch.nan
        if fault in ("too long", "too short"):
            values[0] = values[0].repeat(2, 1) if fault == "too long" else values[0][:1]
        if fault == "die inside":
            values[-1] = torch.zeros(HUGE)
            threading.Thread(target=die_inside).start()
        if flat:
            values = [torch.cat([value.view(-1).view(torch.uint8) for value in values])]
        for value in values:
            dist.broadcast(value, 0, group=groups[group])
            if fault == "die":
                os._exit(1)
        return "sent"

    actions = {
        "join": join,
        "train": train,
        "send": send,
        "describe": lambda: {name: list(tensor.shape) for name, tensor in tensors.items()},
        "logprobs": lambda tokens: reference.logprobs(tokens).tolist(),
        "values": lambda name: tensors[name][:2].tolist(),
    }
    for line in sys.stdin:
        action, fields = json.loads(line)
        print(json.dumps(actions[action](**fields)), flush=True)


HUGE = 30_000_000  # Floats.

if __name__ == "__main__":
    main(sys.argv[1])
