"""The keys that a first start makes are shown on a person's terminal, and in no log."""

import os
import pty
from contextlib import redirect_stdout

import pytest

from appliance.access.local_keys import local_keys
from appliance.config.settings import Settings


@pytest.mark.parametrize(
    ("open_output", "log_format", "session", "is_shown"),
    [
        pytest.param(pty.openpty, "text", 500, True, id="terminal"),
        pytest.param(os.pipe, "text", 500, False, id="pipe"),
        pytest.param(pty.openpty, "json", 500, False, id="json logs on a terminal"),
        pytest.param(pty.openpty, "text", 1, False, id="a container's terminal"),
    ],
)
def test_new_keys_are_shown_only_on_a_terminal(
    tmp_path, monkeypatch, open_output, log_format, session, is_shown
):
    monkeypatch.setattr(os, "getsid", lambda pid: session)
    settings = Settings(data_dir=tmp_path, log_format=log_format)
    reading, writing = open_output()
    with open(reading) as reader, open(writing, "w") as writer, redirect_stdout(writer):
        local_keys(settings)
        print("end", flush=True)
        output = "".join(iter(reader.readline, "end\n"))
    for file in tmp_path / "api.key", tmp_path / "admin.key":
        assert str(file) in output
        assert (file.read_text().strip() in output) == is_shown
