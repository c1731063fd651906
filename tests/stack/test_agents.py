"""The real agents and SDKs, with the guide's lines, against a scripted model.

By default they contact their makers' hosts, so they run only inside a `Namespace`.
"""

import json
import re
import sys
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support.agents import ANSWERS, User, guide_blocks, save_agents_model
from tests.support.namespace import Namespace
from tests.support.server import Server, wait_for

pytestmark = pytest.mark.long

CONTEXT = 65_536
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
COMMANDS = {
    "Claude Code": "claude --print --continue",
    "Codex": "codex --profile appliance exec --skip-git-repo-check resume --last",
    "opencode": "opencode run --continue",
}
SCRIPTS = {
    "Vercel AI SDK": ("node", "ai_sdk.mjs"),
    "LiteLLM": ("python", "litellm_turns.py"),
    "pydantic-ai": ("python", "pydantic_ai_turns.py"),
}
FILLER = "zqxj " * 1400  # A token for each character.
CONTEXT_SETTING = re.compile(r'(?m)^(model_context_window| *"limit":) .*\n')
COUNTS = re.compile(r" prompt_tokens=(\d+) completion_tokens=2 cached_tokens=(\d+)")


@contextmanager
def serve_in(namespace, model, folder, *flags):
    program = namespace.command(folder, sys.executable, "-m", "appliance")
    with Server(model, folder, "--port", 30000, *flags, program=program) as server:
        yield server
        assert not re.search("Traceback|Warning", server.log), server.log


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_agents_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def namespace():
    with Namespace() as namespace:
        yield namespace


@pytest.fixture
def server(namespace, model, tmp_path):
    with serve_in(namespace, model, tmp_path / "server", "--context-length", CONTEXT) as server:
        yield server


@pytest.fixture
def user(namespace, tmp_path):
    return User(namespace, tmp_path / "home")


def token_counts(server):
    """The prompt's and the cached tokens of each call and answer. A title has another length."""
    return [(int(prompt), int(cached)) for prompt, cached in COUNTS.findall(server.log)]


def check_three_turns(server, printed):
    assert re.findall(r"It says \w+\.", printed) == [*ANSWERS.values()], printed
    wait_for(lambda: len(token_counts(server)) >= 6, 5)
    counts = token_counts(server)
    assert len(counts) == 6
    shares = [cached / earlier for (earlier, _), (_, cached) in pairwise(counts)]
    print(f"The first prompt has {counts[0][0]} tokens, and at least {min(shares):.2%} is cached")
    assert min(shares) >= 0.9
    assert not re.findall(r"POST \S+ [45]\d\d", server.log)


def has_compacted(server):
    lengths = [prompt for prompt, _ in token_counts(server)]
    return any(later < earlier - len(FILLER) for earlier, later in pairwise(lengths))


def take_turn(user, setup, command, note, may_fail=False):
    (user.project / "note.txt").write_text(note)
    return user.run("bash", "-ec", f"{setup}{command} 'Read the note.'", may_fail=may_fail)


@pytest.mark.parametrize("agent", COMMANDS)
def test_an_agent_takes_three_turns_with_only_a_url_a_key_and_a_model(server, user, agent):
    setup = CONTEXT_SETTING.sub("", guide_blocks(agent)[0])
    printed = [take_turn(user, setup, COMMANDS[agent], note) for note in ANSWERS]
    check_three_turns(server, "".join(printed))


@pytest.mark.parametrize(
    ("sdk", "api"),
    [
        *(
            (sdk, api)
            for sdk in ("Vercel AI SDK", "pydantic-ai")
            for api in ("chat", "responses", "messages")
        ),
        ("LiteLLM", "chat"),
    ],
)
def test_an_sdk_takes_three_turns(server, user, sdk, api):
    program, name = SCRIPTS[sdk]
    script = (Path(__file__).parent / "agents" / name).read_text()
    (user.project / name).write_text(guide_blocks(sdk)[0] + script)
    check_three_turns(server, user.run(program, name, api, *ANSWERS))


@pytest.mark.parametrize("agent", COMMANDS)
def test_an_agent_compacts_its_history_and_goes_on(server, user, agent):
    turn = partial(take_turn, user, guide_blocks(agent)[0], COMMANDS[agent])
    for _ in range(6):  # More than the context holds.
        turn(FILLER, may_fail=agent == "opencode")  # It reports an overflow that it got over.
    assert ANSWERS["note-51"] in turn("note-51")
    assert has_compacted(server)


def test_opencode_works_where_its_output_limit_does_not_fit(namespace, model, user, tmp_path):
    setup = CONTEXT_SETTING.sub("", guide_blocks("opencode")[0])
    context = 49_152
    with serve_in(namespace, model, tmp_path / "server", "--context-length", context) as server:
        printed = [take_turn(user, setup, COMMANDS["opencode"], note) for note in ANSWERS]
        check_three_turns(server, "".join(printed))
        assert token_counts(server)[0][0] + 32_000 > context  # It asks for that much output.
        turn = partial(take_turn, user, setup, COMMANDS["opencode"])
        for _ in range(4):  # More than the context holds.
            turn(FILLER, may_fail=True)
        assert ANSWERS["note-51"] in turn("note-51")
        assert has_compacted(server)


def test_codex_calls_a_custom_tool_under_the_name_of_a_model_that_it_knows(
    namespace, model, user, tmp_path
):
    name = "gpt-6.2-sol"  # Its tools come in an input item, in namespaces.
    setup = CONTEXT_SETTING.sub("", guide_blocks("Codex")[0]).replace('"default"', f'"{name}"')
    with serve_in(namespace, model, tmp_path / "server", "--served-model-name", name) as server:
        printed = [take_turn(user, setup, COMMANDS["Codex"], note) for note in ANSWERS]
        check_three_turns(server, "".join(printed))


def test_claude_code_takes_our_model_for_haiku(server, user):
    setup = "".join(guide_blocks("Claude Code"))
    printed = take_turn(user, setup, "claude --print --model haiku", "note-51")
    assert ANSWERS["note-51"] in printed


def test_litellm_raises_its_context_window_error(server, user):
    script = f"""
for stream in False, True:
    for length in {CONTEXT}, {100 * CONTEXT}:  # The second is too long even to be counted.
        try:
            messages = [{{"role": "user", "content": "z" * length}}]
            litellm.completion(**chat, messages=messages, stream=stream)
        except litellm.ContextWindowExceededError:
            print("overflow")
"""
    printed = user.run("python", "-c", guide_blocks("LiteLLM")[0] + script)
    assert printed.split().count("overflow") == 4


def test_litellm_reranks(namespace, user, tmp_path):
    documents = ["Bees make honey.", "The bank opens at nine.", "Ice is frozen water."]
    script = f"""
import json
request = {{"query": "When does the bank open?", "documents": {documents}, "top_n": 2}}
for options in reranker, reranker | {{"model": "cohere/default"}}:
    print(json.dumps(litellm.rerank(**options, **request).results))
"""
    model = snapshot_download(RERANKER, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with serve_in(namespace, model, tmp_path / "server"):
        printed = user.run("python", "-c", "".join(guide_blocks("LiteLLM")) + script)
    replies = [*map(json.loads, re.findall(r"(?m)^\[\{.*", printed))]
    assert len(replies) == 2
    for best, second in replies:
        assert best["index"] == 1
        assert 1 >= best["relevance_score"] > 0.5 > second["relevance_score"] >= 0
