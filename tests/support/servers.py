"""Real servers on loopback, and a proxy that makes them fail."""

import getpass
import http.client
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from glob import glob
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests

from support.program import ROOT, wait_for

SCRIPT = [sys.executable, str(ROOT / "scripts" / "team_server.py")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass
class Team:
    url: str
    folder: Path
    logins: dict
    """Each user's environment variables."""

    def api(self, path, **body):
        password = json.loads((self.folder / "secrets.json").read_text())["admin_password"]
        sent = {"json": body} if path.endswith(("search", "delete")) else {"params": body}
        method = "POST" if "json" in sent else "GET"
        answer = requests.request(method, f"{self.url}/api/2.0/mlflow/{path}", auth=("admin", password), **sent)
        answer.raise_for_status()
        return answer.json()

    def experiment_id(self, name):
        return self.api("experiments/get-by-name", experiment_name=name)["experiment"]["experiment_id"]

    def runs(self, experiment):
        return self.api("runs/search", experiment_ids=[self.experiment_id(experiment)], max_results=5000).get(
            "runs", []
        )


@contextmanager
def team_server(folder, *options):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    folder.mkdir(exist_ok=True)
    with (folder / "server.log").open("w") as log:
        command = [*SCRIPT, "start", "--folder", str(folder), "--port", str(port), *options]
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def is_up():
        assert process.poll() is None, (folder / "server.log").read_text()
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/health").ok

    try:
        wait_for(is_up)
        logins = {}
        for name in ("ada", "bob"):
            subprocess.run([*SCRIPT, "add-user", name, "--folder", str(folder)], check=True, capture_output=True)
            words = shlex.split((folder / f"login-{name}.env").read_text())
            logins[name] = dict(word.split("=", 1) for word in words if word != "export")
        yield Team(url, folder, logins)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def postgres(password):
    if not (initdb := shutil.which("initdb") or next(iter(glob("/usr/lib/postgresql/*/bin/initdb")), None)):
        pytest.skip("needs PostgreSQL")
    user = "postgres" if os.geteuid() == 0 else getpass.getuser()  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, user)
        Path(folder, "password").write_text(password)
        port, options = free_port(), {"cwd": folder, "user": user, "stdout": subprocess.DEVNULL, "check": True}
        subprocess.run([initdb, "-U", "team", "-A", "scram-sha-256", "--pwfile", "password", "-N", "data"], **options)
        control = [str(Path(initdb).resolve().with_name("pg_ctl")), "-D", "data", "-w"]
        subprocess.run([*control, "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F", "-l", "log", "start"], **options)
        try:
            yield f"postgresql://team:{password}@127.0.0.1:{port}/postgres"
        finally:
            subprocess.run([*control, "-m", "immediate", "stop"], **options)


class Proxy(ThreadingHTTPServer):
    """`fault(number, path)` gives None to pass a request on, a status, "silent", or "lost" to drop its answer."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.url = target.removeprefix("http://"), f"http://127.0.0.1:{self.server_port}"
        self.fault, self.rewrite = lambda number, path: None, lambda body: body
        self.requests, self.ended = 0, threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.ended.set()
        self.shutdown()
        super().__exit__(*error)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests += 1
        fault = proxy.fault(proxy.requests, self.path)
        if fault == "silent":
            proxy.ended.wait()
            return
        status, answer = fault, b"busy"
        if not isinstance(fault, int):
            connection = http.client.HTTPConnection(proxy.target)
            headers = dict(self.headers) | {"Host": proxy.target, "Accept-Encoding": "identity"}
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            status, answer = response.status, proxy.rewrite(response.read())
        if fault != "lost":
            self.send_response(status)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass
