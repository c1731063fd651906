"""Tenants share the scheduler by their weights, on the fake device."""

import random
from itertools import count

import pytest

from tests.support.rig import Rig, request


class Tenants:
    """A scheduler with several tenants' requests, and a count of what each has been served."""

    def __init__(self, **options):
        self.rig = Rig(**{"pages": 400, "slots": 16, "depth": 2} | options)
        self.requests = []
        self._ids = count()
        self._rng = random.Random(0)

    def send(self, tenant, num_requests, prompt=8, output=20, **fields):
        """Adds requests with these numbers of tokens, and returns the last one's id."""
        for _ in range(num_requests):
            tokens = self._rng.choices(range(1000), k=prompt)
            self.requests.append(request(next(self._ids), tokens, output, tenant, **fields))
            self.rig.scheduler.add(self.requests[-1])
        return self.requests[-1].id

    def run(self, steps):
        for _ in range(steps):
            self.rig.step()

    def served(self, tenant):
        """Returns the prompt and output tokens of the tenant's requests that have any output."""
        num_tokens = 0
        for sent in self.requests:
            output = self.rig.replies[sent.id].tokens
            if sent.identity.tenant == tenant and output:
                num_tokens += len(sent.prompt) + len(output)
        return num_tokens


@pytest.mark.parametrize("pages", [400, 24], ids=["short of slots", "short of pages"])
@pytest.mark.parametrize("shape", [(8, 20), (40, 3), (2, 60)], ids=str)
def test_tokens_are_shared_by_weight_whatever_the_requests_look_like(shape, pages):
    tenants = Tenants(pages=pages)
    tenants.send("light", 900, *shape, priority=9)
    tenants.send("heavy", 900, weight=3)
    tenants.run(500)
    assert tenants.served("heavy") / tenants.served("light") == pytest.approx(3, rel=0.1)


def test_one_tenant_alone_gets_everything_and_a_newcomer_owes_and_is_owed_nothing():
    tenants = Tenants()
    tenants.send("early", 900, weight=0.5)
    tenants.run(300)
    assert min(len(plan.slots) for plan in tenants.rig.plans[5:]) >= 8
    assert tenants.rig.scheduler.load().running >= 8
    before = tenants.served("early")
    tenants.send("late", 900, weight=0.5)
    tenants.run(300)
    assert tenants.served("late") / (tenants.served("early") - before) == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("flood", [{"output": 300}, {"prompt": 2000, "output": 1}], ids=str)
def test_a_light_tenant_waits_a_few_steps_beside_a_flood(flood):
    tenants = Tenants(pages=1000)
    tenants.send("flood", 500, priority=100, **flood)
    for _ in range(8):
        tenants.run(11)
        light = tenants.send("light", 1, output=2)
        tenants.run(5)
        assert tenants.rig.replies[light].tokens
