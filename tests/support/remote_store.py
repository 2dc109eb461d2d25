"""A server on loopback that plays every remote store, and lists the requests that reach it.

As a program, it runs a command with its address in STORE, and then writes that list to `requests.json`.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

CONTENT = b"trained weights"
LOGIN = {"Code": "Success", "AccessKeyId": "role", "SecretAccessKey": "x", "Token": "x"}
LOGIN["Expiration"] = "2999-01-01T00:00:00Z"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        path = self.path.partition("?")[0]
        self.server.seen.append(f"{self.command} {path}")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body = 200, CONTENT
        if path.endswith("/security-credentials/"):
            body = b"role"
        elif path.endswith("/security-credentials/role"):
            body = json.dumps(LOGIN).encode()
        elif path.endswith("/validate-yaml"):
            body = b"{}"
        elif "/paths-info/" in path:
            body = b"[]"
        elif self.command in ("GET", "HEAD") and not path.endswith("last.pt"):
            status, body = 404, b"{}"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


if __name__ == "__main__":
    with serving() as store:
        code = subprocess.run(sys.argv[1:], env=os.environ | {"STORE": store.url}).returncode
    Path("requests.json").write_text(json.dumps(store.seen))
    sys.exit(code)
