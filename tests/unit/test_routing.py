"""Which replica a request goes to."""

from collections import Counter

from appliance.protocol.replica_router import ReplicaRouter, ReplicaRouting
from appliance.protocol.request import Identity, Request, Sampling

EVEN = {0: 0, 1: 0, 2: 0}


def asking(stem, tail=0, tenant=""):
    return Request(0, [stem] * 130 + [tail] * 70, Sampling(1), identity=Identity(tenant))


def test_round_robin_ignores_load_and_least_load_follows_it():
    turns, least = (
        ReplicaRouter(ReplicaRouting("round_robin")),
        ReplicaRouter(ReplicaRouting("least_load")),
    )
    assert [turns.choose(asking(1), {0: 50, 2: 0}) for _ in range(4)] == [0, 2, 0, 2]
    assert {least.choose(asking(1), {0: 5, 1: 2, 2: 3}) for _ in range(4)} == {1}
    assert {least.choose(asking(1), EVEN) for _ in range(3)} == {0, 1, 2}


def test_a_prefix_stays_with_its_replica_until_that_is_far_busier_or_gone():
    router = ReplicaRouter(ReplicaRouting())
    homes = [router.choose(asking(stem), EVEN) for stem in range(3)]
    assert sorted(homes) == [0, 1, 2]
    assert [router.choose(asking(stem, 9), EVEN | {homes[stem]: 8}) for stem in range(3)] == homes
    assert router.choose(asking(0, tenant="other"), EVEN | {homes[0]: 1}) != homes[0]
    assert router.choose(asking(0), EVEN | {homes[0]: 9}) != homes[0]
    assert router.choose(asking(1), {r: 0 for r in EVEN if r != homes[1]}) != homes[1]


def test_fronts_that_share_replicas_agree_on_a_new_prefix():
    first, second = (
        ReplicaRouter(ReplicaRouting(is_shared=True)),
        ReplicaRouter(ReplicaRouting(is_shared=True)),
    )
    homes = [first.choose(asking(stem), EVEN) for stem in range(90)]
    assert homes == [second.choose(asking(stem, 1), EVEN) for stem in reversed(range(90))][::-1]
    assert min(Counter(homes).values()) > 15
