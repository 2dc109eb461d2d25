"""Make Python's HTTP clients send each request that writes to the stand-in server.

Each is patched where a request meets its connection, which is after redirects, proxies and signing.
"""

import os
import re
import socket
from functools import partial
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

from profiler_kit.runtime.sandbox.guards import Function, Guards
from profiler_kit.runtime.sandbox.uploads import record
from profiler_kit.runtime.sandbox.uploads.http_request import HttpRequest

LOOPBACK = "127.0.0.1"

_MODEL_CARD = re.compile(r"(?:/[^/]+)?/([^/]+)/resolve/[^/]+/README\.md")


def guards(folder: str, port: int) -> Guards:
    patches = {"http.client": _http_client, "httpx": _httpx, "httpx2": _httpx, "aiohttp": _aiohttp}
    return {name: partial(patch, partial(_diverts, folder), port) for name, patch in patches.items()}


def _diverts(folder: str, request: HttpRequest) -> bool:
    if request.writes:
        record.note(folder, request.method, request.host + request.path)
        return True
    # `push_to_hub` creates a repository and then reads its model card, which fails if there is no such repository.
    card = request.is_for_hub and _MODEL_CARD.fullmatch(request.path)
    return bool(card and os.path.exists(f"{folder}/repositories/{card[1]}"))


def _http_client(diverts: Function, port: int, client: ModuleType) -> None:
    """urllib, urllib3, requests and botocore are built on it."""

    def putrequest(original: Function, connection: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        connection._profkit_head_is_next = True

    def send(original: Function, connection: Any, args: Any, kwargs: Any) -> Any:
        if vars(connection).pop("_profkit_head_is_next", False):
            first, *lines = args[0].partition(b"\r\n\r\n")[0].decode("latin-1").split("\r\n")
            method, target, _ = first.split(" ")
            if diverts(HttpRequest.of(method, target, dict(line.partition(": ")[::2] for line in lines))):
                if connection.sock:
                    connection.sock.close()
                # The stand-in closes it after one answer, and the next request then connects to the real server.
                connection.sock = socket.create_connection((LOOPBACK, port))
        return original(*args, **kwargs)

    wrap_function_wrapper(client, "HTTPConnection.putrequest", putrequest)
    wrap_function_wrapper(client, "HTTPConnection.send", send)


def _httpx(diverts: Function, port: int, httpx: ModuleType) -> None:
    def guard(kind: type, name: str) -> None:
        original = getattr(kind, name)

        def handle(transport: Any, request: Any) -> Any:
            if diverts(HttpRequest.of(request.method, request.url.raw_path.decode(), request.headers)):
                url = request.url.copy_with(scheme="http", host=LOOPBACK, port=port)
                request = httpx.Request(request.method, url, headers=request.headers, stream=request.stream)
                transport = kind(verify=False, trust_env=False)  # The script's may lead to a proxy.
            return original(transport, request)

        wrap_function_wrapper(kind, name, lambda _, transport, args, kwargs: handle(transport, *args, **kwargs))

    guard(httpx.HTTPTransport, "handle_request")
    guard(httpx.AsyncHTTPTransport, "handle_async_request")


def _aiohttp(diverts: Function, port: int, aiohttp: ModuleType) -> None:
    original = aiohttp.BaseConnector.connect

    def connect(connector: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        if diverts(HttpRequest.of(req.method, req.url.raw_path_qs, req.headers)):
            req.url, req.proxy = req.url.with_scheme("http").with_host(LOOPBACK).with_port(port), None
            connector = aiohttp.TCPConnector(force_close=True)  # The script's may lead to a proxy.
        return original(connector, req, *args, **kwargs)

    wrap_function_wrapper(aiohttp.BaseConnector, "connect", lambda _, own, args, kwargs: connect(own, *args, **kwargs))
