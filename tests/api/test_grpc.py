"""The gRPC port, through the client that a gateway would use."""

import hashlib
import io
import math
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from smg_grpc_proto import sglang_scheduler_pb2 as pb
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from appliance.frontend.api.grpc.methods import Method, MethodGuard
from appliance.frontend.api.grpc.request import as_body
from appliance.frontend.api.grpc.server import SCHEDULER
from tests.support.adapters import save_adapter
from tests.support.gateways import Scheduler, grpc_status
from tests.support.models import END, ROWS, save_model
from tests.support.otlp import Collector, attributes
from tests.support.server import ADMIN_KEY, ROOT, Server, environment, free_port, wait_for

IDS = list(range(100, 130))
SERVICE = pb.DESCRIPTOR.services_by_name["SglangScheduler"]
METHODS_BY_SCOPE = {
    "inference": "Generate Embed Abort GetModelInfo GetServerInfo GetLoads GetTokenizer",
    "weights": "Abort GetModelInfo GetServerInfo GetLoads FlushCache",
    "metrics": "GetLoads",
    "adapters": "LoadLoRAAdapter UnloadLoRAAdapter ListLoadedLoRAAdapters",
}


@pytest.fixture
def user(server):
    with Scheduler(server) as scheduler:
        yield scheduler


@pytest.fixture
def operator(server):
    with Scheduler(server, ADMIN_KEY) as scheduler:
        yield scheduler


def test_a_stream_has_every_token_in_a_chunk_and_ends_as_a_full_reply_does(user, reference):
    expected = reference.greedy(IDS, 8)
    full = user.complete(IDS)
    assert (full.output_ids, full.finish_reason, full.prompt_tokens) == (expected, "length", 30)
    replies = list(user.generate(IDS, params={"n": 2}, stream=True, request_id="mine"))
    assert {reply.request_id for reply in replies} == {"mine"}
    for index in range(2):
        parts = [getattr(r, r.WhichOneof("response")) for r in replies]
        *chunks, last = [part for part in parts if part.index == index]
        assert [token for chunk in chunks for token in chunk.token_ids] == expected
        assert (last.output_ids, last.completion_tokens) == (expected, 8)
        assert last.cached_tokens > 0


def test_zero_is_a_value(user, reference):
    scored = user.complete(IDS, 0, return_logprob=True, token_ids_logprob=[5, 0])
    assert (scored.output_ids, scored.finish_reason) == ([], "length")
    assert scored.input_logprobs.token_ids == IDS
    (row,) = scored.output_logprobs.token_ids_logprobs
    assert row.values == pytest.approx(
        reference.logits(IDS)[-1].log_softmax(-1)[[5, 0]].tolist(), abs=1e-4
    )
    stopped = user.complete(
        IDS, params={"ignore_eos": False, "logit_bias": {"0": 100}, "stop_token_ids": [0]}
    )
    assert (stopped.finish_reason, stopped.WhichOneof("matched_stop")) == (
        "stop",
        "matched_token_id",
    )
    message = pb.GenerateRequest(disaggregated_params={}, data_parallel_rank=0, sampling_params={})
    body = as_body(message, 64)
    assert (body.bootstrap_room, body.data_parallel_rank) == ([0], 0)
    assert (body.sampling_params[0].max_new_tokens, body.sampling_params[0].top_p) == (None, 1)


def test_no_stop_trim_is_passed_on():
    (params,) = as_body(
        pb.GenerateRequest(sampling_params={"no_stop_trim": True}), 64
    ).sampling_params
    assert params.no_stop_trim


def test_logprobs_and_hidden_states(user, reference):
    fields = {"return_logprob": True, "logprob_start_len": 20, "top_logprobs_num": 2}
    *chunks, last = user.generate(IDS, 4, stream=True, return_hidden_states=True, **fields)
    full, tokens = last.complete, IDS + list(last.complete.output_ids)
    table = reference.logits(tokens).log_softmax(-1)
    expected = [table[i - 1, tokens[i]].item() for i in range(21, 34)]
    first, *logprobs = full.input_logprobs.token_logprobs
    assert not first.HasField("value")
    found = [logprob.value for logprob in logprobs] + list(full.output_logprobs.token_logprobs)
    assert found == pytest.approx(expected, abs=1e-4)
    assert full.output_logprobs.top_logprobs[0].token_ids == table[29].topk(2).indices.tolist()
    assert chunks[0].chunk.input_logprobs == full.input_logprobs
    assert not any(chunk.chunk.HasField("input_logprobs") for chunk in chunks[1:])
    assert [s for c in chunks for s in c.chunk.output_logprobs.token_logprobs] == found[9:]
    assert len(full.all_hidden_states) == 33
    state = reference.hidden_states(tokens)[32].tolist()
    assert full.all_hidden_states[32].values == pytest.approx(state, abs=1e-4)


def test_constraints_stops_and_embeddings(user, tokenizer, reference):
    for params in {"regex": "dog|fox"}, {"ebnf_grammar": 'root ::= "dog" | "fox"'}:
        *ids, last = user.complete(IDS, params=params | {"ignore_eos": False}).output_ids
        assert (tokenizer.decode(ids) in ("dog", "fox"), last) == (True, END)
    params = {"logit_bias": {str(tokenizer.convert_tokens_to_ids("a")): 100}, "stop": ["aaa"]}
    stopped = user.complete(IDS, params=params)
    assert (stopped.matched_stop_str, stopped.completion_tokens) == ("aaa", 3)
    vectors = reference.model.get_input_embeddings().weight[IDS].flatten().tolist()
    assert user.complete([], input_embeds=vectors).output_ids == reference.greedy(IDS, 8)


def test_reasoning_is_counted_and_a_grammar_waits_for_its_end(scripted):
    tokenizer = AutoTokenizer.from_pretrained(scripted.http.get("/model_info").json()["model_path"])
    body = {"input_ids": tokenizer.encode("@calls"), "sampling_params": {"temperature": 0}}
    assert "reasoning_tokens" not in scripted.post("/generate", **body)["meta_info"]
    body["sampling_params"]["regex"] = "dog"
    assert scripted.post("/generate", **body)["text"] == "dog"
    body["sampling_params"] |= {"logit_bias": {END: 3}, "max_new_tokens": 3}
    reply = scripted.post("/generate", require_reasoning=True, **body)
    assert (reply["text"][:7], reply["meta_info"]["reasoning_tokens"]) == ("<think>", 3)


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("input_ids", {"ids": []}),
        ("input_ids", {"ids": [ROWS]}),
        ("max_new_tokens", {"count": 600}),
        ("temperature", {"params": {"temperature": float("nan")}}),
        ("n", {"params": {"n": 3_000_000}}),
        ("logit_bias", {"params": {"logit_bias": {"a": 1}}}),
        ("stream_interval", {"params": {"stream_interval": 0}}),
        ("custom_params", {"params": {"custom_params": {"a": float("inf")}}}),
        ("ebnf_grammar", {"params": {"ebnf_grammar": "root ::= ("}}),
        ("regex", {"params": {"regex": "[z-a"}}),
        ("lora_id", {"lora_id": "none"}),
        ("request_id", {"request_id": "é" * 50_000}),
        ("data_parallel_rank", {"data_parallel_rank": 1}),
        ("bootstrap_room", {"disaggregated_params": {}}),
        ("custom_logit_processor", {"custom_logit_processor": "gASV"}),
        ("pixel_values", {"mm_inputs": {"pixel_values": {"data": b"1234"}}}),
        ("image_data", {"mm_inputs": {"image_data": [b"1234"]}}),
        ("input_embeds", {"ids": [], "input_embeds": [0.5] * 65}),
    ],
)
def test_bad_input_names_its_field(user, field, change):
    code, message = grpc_status(lambda: user.generate(**{"ids": IDS} | change))
    assert (code, field in message) == ("INVALID_ARGUMENT", True), message


def test_a_message_that_is_too_large_or_malformed(user):
    assert grpc_status(lambda: user.generate([300] * 2**20))[0] == "RESOURCE_EXHAUSTED"
    raw = user.channel.unary_stream(f"/{SERVICE.full_name}/Generate")
    assert grpc_status(lambda: raw(b"\xff", metadata=user.metadata))[0] == "INVALID_ARGUMENT"
    assert grpc_status(lambda: raw(b"\xff"))[0] == "UNAUTHENTICATED"
    assert "--is-embedding" in grpc_status(lambda: user.Embed(tokenized={"input_ids": IDS}))[1]


def test_every_method_wants_a_key_with_its_scope(server):
    keys = {scope: server.new_key(scopes=[scope])["secret"] for scope in METHODS_BY_SCOPE}
    for scope, key in (keys | {"none": None, "wrong": "wrong"}).items():
        with Scheduler(server, key) as scheduler:
            for name in SERVICE.methods_by_name:
                code, _ = grpc_status(getattr(scheduler, name))
                if name in ["HealthCheck", *METHODS_BY_SCOPE.get(scope, "").split()]:
                    assert code in ("OK", "INVALID_ARGUMENT"), (scope, name)
                else:
                    assert code == (
                        "PERMISSION_DENIED" if scope in METHODS_BY_SCOPE else "UNAUTHENTICATED"
                    )


def test_a_method_with_no_scope_fails_the_start():
    guard, others = MethodGuard(None, SimpleNamespace(), None), dict(SCHEDULER)
    handle = others.pop("Abort").handle
    for methods in others, others | {"Abort": Method(handle, {})}:
        with pytest.raises(TypeError, match="Abort declares no scope"):
            guard.handlers(SERVICE.methods, methods)


def test_limits_usage_and_metrics_are_those_of_http(server):
    key = server.new_key(token_budget=100)
    assert server.generate(key, 30, 10).status_code == 200
    with Scheduler(server, key["secret"]) as scheduler:
        call = scheduler.generate(IDS, 10)
        list(call)
        assert dict(call.trailing_metadata())["x-ratelimit-remaining-tokens"] == "20"
        assert grpc_status(lambda: scheduler.generate(IDS, 10))[0] == "RESOURCE_EXHAUSTED"
    usage = server.usage(key)
    assert (usage["requests"], usage["prompt_tokens"], usage["completion_tokens"]) == (2, 60, 20)
    labels = f'endpoint="/{SERVICE.full_name}/Generate",method="POST",status_code="429"'
    assert f"sglang:http_responses_total{{{labels}}} 1.0" in server.http.get("/metrics").text


@pytest.mark.parametrize("stream", [False, True])
def test_a_cancel_and_an_abort_stop_work(server, operator, stream):
    key = server.new_key()
    with Scheduler(server, key["secret"]) as own, Scheduler(server) as other:
        assert server.admin.post(f"{server.url}/hold_requests").status_code == 200
        try:
            left, aborted = (own.generate(IDS, stream=stream, request_id=name) for name in "ab")
            wait_for(lambda: own.GetLoads().aggregate.total_reqs == 2)
            left.cancel()
            assert other.Abort(request_id="b").message.startswith("0 ")
            assert own.Abort(request_id="b").message.startswith("1 ")
            assert [reply.complete.finish_reason for reply in aborted] == ["abort"]
            wait_for(lambda: own.GetLoads().aggregate.total_reqs == 0)
        finally:
            server.admin.post(f"{server.url}/release_requests")
    assert (server.usage(key)["requests"], server.usage(key)["completion_tokens"]) == (2, 0)


def test_information(user, tokenizer, tmp_path):
    model, info = user.GetModelInfo(), user.GetServerInfo()
    assert (model.served_model_name, model.model_type) == ("org/tiny", "llama")
    assert (model.max_context_length, model.vocab_size, model.eos_token_ids) == (512, ROWS, [END])
    assert (info.server_args["dp_size"], info.server_args["api_key"]) == (1, None)
    (load,) = user.GetLoads(include=["core", "memory"]).loads
    assert load.max_total_num_tokens == load.memory.token_capacity == info.max_total_num_tokens
    assert (load.HasField("queues"), user.GetLoads().loads[0].HasField("queues")) == (False, True)
    assert grpc_status(lambda: user.GetLoads(dp_rank=1))[0] == "INVALID_ARGUMENT"
    chunks = list(user.GetTokenizer())
    archive = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(archive).hexdigest()
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    chat, fetched = [{"role": "user", "content": "Größe"}], AutoTokenizer.from_pretrained(tmp_path)
    assert fetched.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)


def test_health_and_reflection_need_no_key(user):
    health = health_pb2_grpc.HealthStub(user.channel)
    message = health_pb2.HealthCheckRequest(service=SERVICE.full_name)
    watch = health.Watch(message)
    assert (
        health.Check(message).status == next(watch).status == health_pb2.HealthCheckResponse.SERVING
    )
    watch.cancel()
    assert grpc_status(lambda: health.Check(type(message)(service="other")))[0] == "NOT_FOUND"
    database = ProtoReflectionDescriptorDatabase(user.channel)
    assert {SERVICE.full_name, "grpc.health.v1.Health"} <= set(database.get_services())
    assert database.FindFileContainingSymbol(SERVICE.full_name).package == "sglang.grpc.scheduler"


def test_control_methods_take_effect_and_are_audited(server, user, operator, tiny):
    user.complete(IDS)
    assert operator.FlushCache().success
    plain = user.complete(IDS)
    assert plain.cached_tokens == 0
    folder = server.data / "grpc-adapter"
    save_adapter(tiny, folder, strength=1)
    fields = {"lora_name": "mine", "lora_path": str(folder), "pinned": True}
    assert "lora_id" in grpc_status(lambda: operator.LoadLoRAAdapter(lora_id="other", **fields))[1]
    assert operator.LoadLoRAAdapter(lora_id="mine", **fields).loaded_lora_ids == ["mine"]
    listed = operator.ListLoadedLoRAAdapters().loaded_adapters
    assert list(listed) == [pb.LoadedLoRAAdapter(lora_id="mine", **fields)]
    params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    over_http = server.post("/generate", input_ids=IDS, lora_path="mine", sampling_params=params)
    adapted = user.complete(IDS, lora_id="mine").output_ids
    assert plain.output_ids != adapted == over_http["output_ids"]
    assert operator.UnloadLoRAAdapter(lora_name="mine").loaded_lora_ids == []
    assert "output_dir" in grpc_status(lambda: operator.StartProfile(output_dir="/tmp"))[1]
    assert grpc_status(operator.StopProfile)[0] == "FAILED_PRECONDITION"
    seen = {(entry["action"], entry["outcome"]) for entry in server.get("/audit")["data"]}
    done = {(action, "success") for action in ("cache.flush", "adapter.create", "adapter.delete")}
    assert done | {("profile.start", "refused")} <= seen


def test_kv_events_are_replayed_followed_and_resumed(server, user, operator):
    def stored(stream, ids):
        """The next batch that has the first page of these."""
        for batch in stream:
            for event in batch.events:
                if event.stored.blocks and event.stored.blocks[0].token_ids == ids[:16]:
                    return batch.sequence_number, event.stored
        raise AssertionError("the stream ended")

    first, second = list(range(300, 260, -1)), list(range(250, 210, -1))
    user.complete(first, 1)
    stream = operator.SubscribeKvEvents()
    number, pages = stored(stream, first)
    assert [list(block.token_ids) for block in pages.blocks] == [first[:16], first[16:32]]
    assert (pages.HasField("parent_block_hash"), pages.medium, pages.tier) == (False, "GPU", 1)
    user.complete(second, 1)
    later, _ = stored(stream, second)
    stream.cancel()
    assert later > number
    key = server.new_key(scopes=["admin"])
    with Scheduler(server, key["secret"]) as scheduler:
        resumed = scheduler.SubscribeKvEvents(start_sequence_number=later)
        assert next(resumed).sequence_number == later
        server.admin.delete(f"/keys/{key['id']}")
        assert grpc_status(lambda: resumed)[0] == "UNAUTHENTICATED"


@pytest.mark.long
def test_kv_events_do_not_resume_from_another_engines_number(operator):
    code, _ = grpc_status(lambda: operator.SubscribeKvEvents(start_sequence_number=10**9))
    assert code == "OUT_OF_RANGE"


@pytest.mark.long
def test_embed_equals_encode_and_is_traced(tmp_path):
    model, trace = save_model(tmp_path / "model", "bert", auto=AutoModel), "1" * 32
    with Collector("grpc") as collector:
        flags = "--grpc-port", 0, "--otlp-traces-endpoint", collector.url, "--is-embedding"
        with Server(model, tmp_path, *flags) as server, Scheduler(server, ADMIN_KEY) as scheduler:
            scheduler.metadata.append(("traceparent", f"00-{trace}-{'2' * 16}-01"))
            reply = scheduler.Embed(tokenized={"input_ids": IDS}, token_type_ids=[0] * 30)
            expected = server.post("/encode", input_ids=IDS)["embedding"]
            assert reply.embedding == pytest.approx(expected, abs=1e-5)
            assert (reply.embedding_dim, reply.prompt_tokens) == (64, 30)
            assert not scheduler.GetModelInfo().is_generation
            assert grpc_status(lambda: scheduler.generate(IDS))[0] == "INVALID_ARGUMENT"
            assert grpc_status(scheduler.SubscribeKvEvents)[0] == "UNIMPLEMENTED"
    routes = [attributes(span).get("http.route") for span in collector.trace(trace)]
    assert f"/{SERVICE.full_name}/Embed" in routes


@pytest.mark.long
def test_a_cross_encoder_scores_a_pair(tmp_path):
    auto = AutoModelForSequenceClassification
    model = save_model(tmp_path / "model", "bert", auto=auto, num_labels=1, pad_token_id=1)
    with Server(model, tmp_path, "--grpc-port", 0) as server, Scheduler(server) as scheduler:
        (logit,) = scheduler.Embed(texts=["dog", "fox"], is_cross_encoder=True).embedding
        (ranked,) = server.post("/v1/rerank", query="dog", documents=["fox"])
        assert 1 / (1 + math.exp(-logit)) == pytest.approx(ranked["score"], abs=1e-5)
        assert scheduler.GetModelInfo().num_labels == 1


@pytest.mark.long
def test_sglangs_entry_point_puts_grpc_on_the_port(tiny, tmp_path):
    port, path = free_port(), f"{ROOT}:{ROOT / 'ops/container'}"
    flags = "--model-path", tiny, "--port", port, "--admin-port", 0, "--data-dir", tmp_path
    command = [sys.executable, "-m", "sglang.srt.entrypoints.grpc_server", *map(str, flags)]
    env = environment(PYTHONPATH=path, APPLIANCE_DATA_DIR=str(tmp_path), APPLIANCE_DEVICE="cpu")
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert f"gRPC is at 127.0.0.1:{port}\n" in iter(process.stdout.readline, "")
            subprocess.run(
                [sys.executable, ROOT / "ops/container/appliance-ready"], env=env, check=True
            )
            with Scheduler(f"127.0.0.1:{port}", None) as scheduler:
                assert scheduler.complete(IDS).completion_tokens == 8
        finally:
            process.terminate()
