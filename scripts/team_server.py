"""A team's MLflow server, with logins and proxied artifacts. All that it keeps is in one private folder."""

import argparse
import json
import os
import secrets
import shlex
import sys
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote, urlsplit

import requests

LOOPBACK = "127.0.0.1"


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def write_private(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    with open(partial, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    partial.replace(path)


def read_secrets(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / "secrets.json").read_text())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        fail(f"Cannot read {folder / 'secrets.json'}: {error}. Restore it from a backup.")


def start(folder: Path, host: str, port: int, database: str | None, public_url: str | None) -> None:
    if database and not database.startswith(("postgresql", "sqlite:///")):
        fail("--database takes a URI such as postgresql://user@host/name.")
    if public_url and not (urlsplit(public_url).scheme in ("http", "https") and urlsplit(public_url).netloc):
        fail("--public-url takes a URL such as https://mlflow.example.com.")
    # Which driver is the default depends on SQLAlchemy's version.
    database = database and database.replace("postgresql://", "postgresql+psycopg://", 1)
    os.umask(0o077)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        fail(f"Cannot create {folder}: {error.strerror}. Give another --folder.")
    kept = {"admin_password": secrets.token_urlsafe(24), "session_key": secrets.token_urlsafe(32)} | read_secrets(
        folder
    )
    # The database is remembered, so that a start without the option does not show an empty server.
    kept |= {"url": f"http://{host}:{port}", "public_url": public_url} | ({"database": database} if database else {})
    write_private(folder / "secrets.json", json.dumps(kept, indent=2))
    logins = f"sqlite:///{quote(str(folder))}/logins.db".replace("%", "%%")
    settings = (
        f"default_permission = EDIT\ndatabase_uri = {logins}\nadmin_username = admin\nauth_cache_ttl_seconds = 60"
    )
    write_private(folder / "auth.ini", f"[mlflow]\n{settings}\n")

    urls = [kept["url"], *[f"http://localhost:{port}"] * (host == LOOPBACK), *[public_url or ""] * bool(public_url)]
    # Through the environment, where no process list shows them.
    os.environ |= {
        "MLFLOW_BACKEND_STORE_URI": kept.get("database") or f"sqlite:///{quote(str(folder))}/mlflow.db",
        "MLFLOW_FLASK_SERVER_SECRET_KEY": kept["session_key"],
        "MLFLOW_AUTH_ADMIN_PASSWORD": kept["admin_password"],
        "MLFLOW_AUTH_CONFIG_PATH": str(folder / "auth.ini"),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    print(
        f"Starting {urls[-1] if public_url else urls[0]}. The password of admin is in {folder / 'secrets.json'}.",
        flush=True,
    )
    os.chdir(folder)
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--app-name", "basic-auth", "--workers", "1"]
    command += ["--serve-artifacts", "--artifacts-destination", str(folder / "artifacts")]
    command += ["--host", host, "--port", str(port)]
    command += ["--allowed-hosts", ",".join(urlsplit(url).netloc for url in urls)]
    command += ["--cors-allowed-origins", ",".join("://".join(urlsplit(url)[:2]) for url in urls)]
    os.execv(sys.executable, command)


def add_user(folder: Path, name: str) -> None:
    if not (kept := read_secrets(folder)):
        fail(f"{folder} holds no server. Start one first, or give --folder.")
    password = secrets.token_urlsafe(18)
    session = requests.Session()
    session.trust_env = False  # The admin's login goes to no proxy.
    try:
        answer = session.post(
            f"{kept['url']}/api/2.0/mlflow/users/create",
            json={"username": name, "password": password},
            auth=("admin", kept["admin_password"]),
            timeout=30,
        )
    except requests.RequestException:
        fail(f"The server at {kept['url']} does not answer. Start it first.")
    if not answer.ok:
        fail(
            f"There is a user {name} already." if "ALREADY_EXISTS" in answer.text else f"The server said: {answer.text}"
        )
    login = folder / f"login-{quote(name, safe='')}.env"
    variables = {"URI": kept.get("public_url") or kept["url"], "USERNAME": name, "PASSWORD": password}
    write_private(
        login, "".join(f"export MLFLOW_TRACKING_{key}={shlex.quote(value)}\n" for key, value in variables.items())
    )
    print(f"Give {name} the file {login}, to `source` in their shell, and then delete it here.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="team-server", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    starting = commands.add_parser("start", help="run the server until it is stopped")
    starting.add_argument("--host", default=LOOPBACK, help="this machine's name, to serve beyond loopback")
    starting.add_argument("--port", type=int, default=5000)
    starting.add_argument("--database", help="a PostgreSQL URI, in place of SQLite; PGPASSWORD may hold its password")
    starting.add_argument("--public-url", help="where a proxy in front of it is reached")
    adding = commands.add_parser("add-user", help="make a login on the running server")
    adding.add_argument("name")
    for command in (starting, adding):
        command.add_argument("--folder", type=Path, default=Path("profkit-server"))
    options = vars(parser.parse_args())
    options["folder"] = options["folder"].expanduser().absolute()
    (start if options.pop("command") == "start" else add_user)(**options)


if __name__ == "__main__":
    main()
