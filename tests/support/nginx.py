"""A real nginx in front of a server's ports."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx

from tests.support.server import wait_for

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log access.log;
    {temporary_folders}
    server {{
        listen 127.0.0.1:{port};
        proxy_http_version 1.1;
        proxy_buffering off;
        {locations}
    }}
}}
"""


@contextmanager
def nginx(folder, port, upstreams):
    """`upstreams` maps each path's prefix to the URL behind it. Yields the access log's path."""
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    config = CONFIG.format(
        port=port,
        temporary_folders=" ".join(f"{kind}_temp_path {kind};" for kind in kinds),
        locations=" ".join(
            f"location {p}/ {{ proxy_pass {url}/; }}" for p, url in upstreams.items()
        ),
    )
    (folder / "nginx.conf").write_text(config)
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:

        def is_listening():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/none")

        try:
            wait_for(is_listening)
            yield folder / "access.log"
        finally:
            process.terminate()
