"""Images, video and audio through each API, and the hosts that they may come from."""

from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.support.media import (
    MediaModel,
    audio_file,
    data_url,
    image_file,
    random_image,
    tone,
    video_file,
)
from tests.support.server import Server
from tests.support.vision import media_model

CHAT = "/v1/chat/completions"
PLACEHOLDER = "<|image_pad|>"
IMAGE = random_image(50, 40)
PNG = image_file(IMAGE)
FRAMES = [random_image(40, 24, seed) for seed in range(4)]
GREEDY = {"temperature": 0, "ignore_eos": True, "logit_bias": {360: -1e4, 361: -1e4}}


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits += 1
        target = self.path.partition("?to=")[2] or ("/loop" if self.path == "/loop" else None)
        self.send_response(302 if target else 404 if self.path == "/gone" else 200)
        self.send_header("Location", target or "")
        self.end_headers()
        padding = bytes(2**20 if self.path == "/large" else 0)
        self.wfile.write(b"" if target else PNG + padding)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Two file servers, of which only the first is an allowed media host."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Files) for _ in range(2)]
    for one in servers:
        one.visits, one.url = 0, f"http://127.0.0.1:{one.server_port}"
        Thread(target=one.serve_forever, daemon=True).start()
    yield servers
    for one in servers:
        one.shutdown()
        one.server_close()


@pytest.fixture(scope="module")
def vision_server(tmp_path_factory, hosts):
    home = tmp_path_factory.mktemp("media")
    model = MediaModel(home / "model", "qwen vl")
    flags = "--allowed-media-host", hosts[0].url.removeprefix("http://"), "--max-body-bytes", 2**20
    with Server(home / "model", home, *flags, "--allow-auto-truncate") as server:
        server.model = model
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


def part(source, kind="image_url"):
    return {"type": kind, kind: {"url": source if isinstance(source, str) else data_url(source)}}


def chat(server, *parts, **more):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Who?"}]}]
    body = {"messages": messages, "max_tokens": 6, "return_token_ids": True}
    return server.http.post(CHAT, json=GREEDY | body | more)


def assert_greedy(model, text, items, tokens):
    logits = model.logits(model.inputs(text, items), tokens)[:, : model.sampled]
    logits[:, 360:362] -= 1e4
    assert tokens == logits.argmax(1).tolist()


def test_every_api_sees_the_same_image(vision_server, hosts):
    text = f"<|start|>user\n({PLACEHOLDER})Who?<|end|>\n<|start|>assistant\n"
    encoded = b64encode(PNG).decode()
    first = chat(vision_server, part(PNG)).json()
    (choice,) = first["choices"]
    count = first["usage"]["prompt_tokens"]
    inputs = vision_server.model.inputs(text, [IMAGE])
    assert choice["prompt_token_ids"] == inputs["input_ids"][0, 1:].tolist()
    for url in f"{hosts[0].url}/a", f"{hosts[0].url}/?to=/a", f"DATA:;base64,{encoded.rstrip('=')}":
        reply = chat(vision_server, part(url)).json()
        assert reply["choices"][0]["token_ids"] == choice["token_ids"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == count - 1

    block = {"type": "image", "source": {"type": "base64", "data": encoded}}
    messages = [{"role": "user", "content": [block, {"type": "text", "text": "Who?"}]}]
    assert (
        vision_server.post("/v1/messages/count_tokens", messages=messages)["input_tokens"] == count
    )
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    shown = vision_server.post(
        "/v1/messages/count_tokens", messages=[{"role": "user", "content": [result]}]
    )
    assert shown["input_tokens"] > choice["prompt_token_ids"].count(360)
    usage = vision_server.post("/v1/messages", messages=messages, max_tokens=1)["usage"]
    assert usage["cache_read_input_tokens"] == count - 1
    parts = [
        {"type": "input_image", "image_url": data_url(PNG)},
        {"type": "input_text", "text": "Who?"},
    ]
    stored = vision_server.openai.responses.create(
        input=[{"role": "user", "content": parts}], max_output_tokens=1
    )
    again = vision_server.openai.responses.create(
        input="So?", previous_response_id=stored.id, max_output_tokens=1
    )
    assert again.usage.input_tokens_details.cached_tokens >= count
    assert stored.usage.input_tokens_details.cached_tokens == count - 1


def test_each_prompt_of_a_batch_has_its_own_media(vision_server):
    other = random_image(30, 30, 7)
    texts = [f"A {PLACEHOLDER} b", "None", f"A {PLACEHOLDER} <|video_pad|> {PLACEHOLDER} c"]
    replies = vision_server.post(
        "/generate",
        text=texts,
        image_data=[
            b64encode(PNG).decode(),
            None,
            [data_url(image_file(other)), {"url": data_url(PNG)}],
        ],
        video_data=[None, None, data_url(video_file(FRAMES, 2))],
        sampling_params=GREEDY | {"max_new_tokens": 6},
    )
    each = [[IMAGE], [], [other, (FRAMES, 2), IMAGE]]
    for text, items, reply in zip(texts, each, replies, strict=True):
        assert_greedy(vision_server.model, text, items, reply["output_ids"])


def test_a_dropped_turn_takes_its_images_with_it(vision_server):
    last = {"role": "user", "content": [part(PNG), {"type": "text", "text": "Who?"}]}
    old = {
        "role": "user",
        "content": [part(image_file(random_image(30, 30, 7))), *[part(PNG)] * 40],
    }
    response = chat(vision_server, messages=[old, last])
    assert response.headers["x-truncated-messages"] == "1"
    assert response.json()["choices"] == chat(vision_server, part(PNG)).json()["choices"]


def test_a_placeholder_that_is_typed_stays_text(vision_server):
    reply = chat(
        vision_server,
        {"type": "text", "text": PLACEHOLDER},
        part(video_file(FRAMES, 2), "video_url"),
    ).json()
    assert {360, 361} & {*reply["choices"][0]["prompt_token_ids"]} == {361}


def test_bad_media_get_a_400_that_says_why(vision_server, hosts, tmp_path):
    (tmp_path / "own.png").write_bytes(PNG)
    allowed, other = (host.url for host in hosts)
    for words, parts in [
        ("not a whole PNG", [part(PNG[:200])]),
        ("not a whole PNG", [part(b"")]),
        ("not a whole video", [part(b"text", "video_url")]),
        ("holds no video", [part(audio_file(tone(1)), "video_url")]),
        ("takes no audio", [part(audio_file(tone(1)), "audio_url")]),
        ("base64", [part(f"file://{tmp_path}/own.png")]),
        ("base64", [part(f"{tmp_path}/own.png")]),
        ("is not allowed", [part(other)]),
        ("is not allowed", [part(f"{allowed}/?to={other}")]),
        ("is not allowed", [part(f"{allowed}@{other.removeprefix('http://')}/")]),
        ("redirects more", [part(f"{allowed}/loop")]),
        ("answers with 404", [part(f"{allowed}/gone")]),
        ("more than 1,048,576 bytes", [part(f"{allowed}/large")]),
        ("send less media", [part(PNG)] * 40),
        ("the limit is 256", [part("")] * 257),
        ("a part is", [{"type": "image_url"}]),
    ]:
        response = chat(vision_server, *parts)
        assert (response.status_code, words in response.text) == (400, True), response.text
    assert hosts[1].visits == 0
    for words, body in [
        ("1 of <|image_pad|>, but 0", {"text": PLACEHOLDER}),
        ("1 of <|image_pad|>, but 2", {"text": PLACEHOLDER, "image_data": [data_url(PNG)] * 2}),
        ("0 of <|image_pad|>, but 1", {"input_ids": [5], "image_data": data_url(PNG)}),
        ("3 values for 2", {"text": [PLACEHOLDER] * 2, "image_data": [data_url(PNG)] * 3}),
        ("the limit is 256", {"text": ["a"] * 4096, "image_data": [[None] * 2000]}),
        ("image_data", {"text": PLACEHOLDER, "image_data": [5]}),
        ("not a token id", {"input_ids": [360, [1], 360.0], "image_data": data_url(PNG)}),
    ]:
        response = vision_server.http.post("/generate", json=body)
        assert (response.status_code, words in response.text) == (400, True), response.text


@pytest.mark.long
@pytest.mark.parametrize("kind", ["qwen audio", "yi-vl"])
def test_audio_and_a_template_that_takes_only_text(kind, tmp_path):
    model = MediaModel(tmp_path / "model", kind)
    audio = {"data": b64encode(audio_file(tone(1))).decode(), "format": "wav"}
    given, item, text = {
        "yi-vl": (part(PNG), IMAGE, "### Human: <image_placeholder>\nWho?\n### Assistant:"),
        "qwen audio": (
            {"type": "input_audio", "input_audio": audio},
            tone(1),
            "<|start|>user\n(<|AUDIO|>)Who?<|end|>\n<|start|>assistant\n",
        ),
    }[kind]
    with Server(tmp_path / "model", tmp_path) as server:
        (choice,) = chat(server, given).json()["choices"]
    model.tokenizer.backend_tokenizer.post_processor = None  # The templates have no start token.
    assert_greedy(model, text, [item], choice["token_ids"])


@pytest.mark.long
def test_a_model_whose_tower_is_not_loaded_chats_and_refuses_images(tmp_path):
    MediaModel(tmp_path / "model", "smolvlm")  # Its template takes only lists of parts.
    with Server(tmp_path / "model", tmp_path, "--language-model-only") as server:
        messages = [{"role": "user", "content": "The quick brown fox"}]
        tokens = server.post("/tokenize", messages=messages)["tokens"]
        assert "The quick brown fox" in server.post("/detokenize", tokens=tokens)["text"]
        assert chat(server).status_code == 200
        refusal = chat(server, part(PNG))
        assert refusal.status_code == 400
        assert "takes no image, since only its text model is served" in refusal.text
        assert not server.http.get("/model_info").json()["has_image_understanding"]


@pytest.mark.parametrize("kind", ["gemma4 moe", "qwen3.5"])
@pytest.mark.long
def test_a_chat_with_an_image_equals_transformers(kind, tmp_path):
    model = media_model(tmp_path / "model", kind)
    with Server(tmp_path / "model", tmp_path) as server:
        choice = chat(server, part(PNG)).json()["choices"][0]
    text = f"<|start|>user\n({model.marks['image']})Who?<|end|>\n<|start|>assistant\n"
    inputs = model.inputs(text, [IMAGE])
    for key in "input_ids", "mm_token_type_ids":  # The template has no BOS.
        inputs[key] = inputs[key][:, 1:]
    logits = model.logits(inputs, choice["token_ids"])[:, : model.sampled]
    logits[:, [360, 361]] -= 1e4
    assert choice["token_ids"] == logits.argmax(1).tolist()
