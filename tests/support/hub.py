"""A mock of the Hugging Face Hub, which serves local folders."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "1" * 40


@contextmanager
def serve_hub(root, intercept=lambda path: None, is_mirror=lambda: False):
    """`root/owner/name` is a repository. Yields the variables that point a client here.

    `intercept` may give a status and headers to answer a path with. A mirror serves only files,
    and its 404 has none of the Hub's headers.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            """Sends the headers, and returns the body that a GET would have."""
            address = self.path.partition("?")[0]
            if refusal := intercept(address):
                self.send_response(refusal[0])
                for header in (refusal[1] | {"Content-Length": "0"}).items():
                    self.send_header(*header)
                self.end_headers()
                return b""
            repository, is_file, rest = (
                address[1:].removeprefix("api/models/").partition("/resolve/")
            )
            folder = root.joinpath(*repository.split("/")[:2])
            revision, _, name = rest.partition("/")
            path = folder / unquote(name)
            if is_mirror() and not (is_file and path.is_file()):
                self.send_response(404)
                self.send_header("Content-Length", "0")
                self.end_headers()
                return b""
            if not path.exists():
                self.send_response(404)
                self.send_header(
                    "X-Error-Code", "EntryNotFound" if folder.exists() else "RepoNotFound"
                )
                data = b""
            else:
                data = path.read_bytes() if is_file else self._listing(repository, folder)
                self.send_response(200)
                self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("X-Repo-Commit", revision if len(revision) == 40 else COMMIT)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def _listing(self, repository, folder):
            files = {
                str(p.relative_to(folder)): p.stat().st_size
                for p in folder.rglob("*")
                if p.is_file()
            }
            if "/tree/" in repository:
                listing = [
                    {"type": "file", "path": n, "size": s, "oid": COMMIT} for n, s in files.items()
                ]
            else:
                listing = {
                    "id": repository,
                    "sha": COMMIT,
                    "siblings": [{"rfilename": n} for n in files],
                }
            return json.dumps(listing).encode()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(root / ".cache"),
        }
        server.shutdown()
