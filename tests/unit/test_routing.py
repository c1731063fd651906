"""The choice of the replica that a request goes to."""

from collections import Counter

from appliance.protocol.replica_router import ReplicaRouter, ReplicaRouting
from appliance.protocol.request import Identity, Request, Sampling

EVEN = {0: 0, 1: 0, 2: 0}


def request(prefix, suffix=0, tenant=""):
    return Request(0, [prefix] * 130 + [suffix] * 70, Sampling(1), identity=Identity(tenant))


def test_round_robin_ignores_load_and_least_load_follows_it():
    round_robin = ReplicaRouter(ReplicaRouting("round_robin"))
    least_load = ReplicaRouter(ReplicaRouting("least_load"))
    assert [round_robin.choose(request(1), {0: 50, 2: 0}) for _ in range(4)] == [0, 2, 0, 2]
    assert {least_load.choose(request(1), {0: 5, 1: 2, 2: 3}) for _ in range(4)} == {1}
    assert {least_load.choose(request(1), EVEN) for _ in range(3)} == {0, 1, 2}


def test_a_prefix_stays_with_its_replica_until_that_is_far_busier_or_gone():
    router = ReplicaRouter(ReplicaRouting())
    replicas = [router.choose(request(prefix), EVEN) for prefix in range(3)]
    assert sorted(replicas) == [0, 1, 2]
    assert [
        router.choose(request(prefix, 9), EVEN | {replicas[prefix]: 8}) for prefix in range(3)
    ] == replicas
    assert router.choose(request(0, tenant="other"), EVEN | {replicas[0]: 1}) != replicas[0]
    assert router.choose(request(0), EVEN | {replicas[0]: 9}) != replicas[0]
    assert router.choose(request(1), {r: 0 for r in EVEN if r != replicas[1]}) != replicas[1]


def test_frontends_that_share_replicas_agree_on_a_new_prefix():
    first = ReplicaRouter(ReplicaRouting(is_shared=True))
    second = ReplicaRouter(ReplicaRouting(is_shared=True))
    replicas = [first.choose(request(prefix), EVEN) for prefix in range(90)]
    assert (
        replicas
        == [second.choose(request(prefix, 1), EVEN) for prefix in reversed(range(90))][::-1]
    )
    assert min(Counter(replicas).values()) > 15
