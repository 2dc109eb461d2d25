"""A server on loopback that discards what a trial uploads, and answers as the real store does on success."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple
from urllib.parse import unquote

from profiler_kit.runtime.sandbox.uploads.clients import LOOPBACK
from profiler_kit.runtime.sandbox.uploads.http_request import HttpRequest

KEPT_BYTES = 1 << 20
"""Of a request's body. The answers need only the short ones that describe an upload."""

HUB_LARGE_BYTES = 10**7

_ID = "0" * 40
_S3_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"
_S3_RESULT = f'<Result xmlns="{_S3_NAMESPACE}"><UploadId>{_ID}</UploadId><ETag>{_ID}</ETag></Result>'


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    body: str | dict[str, Any] = ""


class StandIn(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, folder: Path) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.port, self._repositories = self.server_address[1], folder / "repositories"
        self._repositories.mkdir()

    def respond(self, request: HttpRequest, body: bytes, size: int) -> Response:
        if "multipart/mixed" in request.headers.get("content-type", ""):
            return _batch(request, body)
        if request.is_for_hub:
            return self._hub(request, _fields(body))
        if request.is_for_gcs:
            return _gcs(request, size)
        if request.is_for_azure:
            return _azure(request)
        if request.method == "DELETE":
            return Response(204, {})
        if request.is_for_s3:
            return Response(200, {"Content-Type": "application/xml"}, _S3_RESULT)
        return Response(200, {}, {})

    def _hub(self, request: HttpRequest, fields: dict[str, Any]) -> Response:
        if not request.writes:
            return Response(404, {"X-Error-Code": "EntryNotFound"})
        site = f"{_scheme(request)}://{request.host}"
        if request.path.endswith("/api/repos/create"):
            name, kind = Path(fields["name"]).name, fields.get("type") or "model"
            (self._repositories / name).touch()
            owner = fields.get("organization") or "profkit-trial"  # Only the Hub knows the user's name.
            return Response(200, {}, {"url": f"{site}/{'' if kind == 'model' else f'{kind}s/'}{owner}/{name}"})
        if "/preupload/" in request.path:
            # The client hands no "regular" file to LFS or Xet. It holds those in memory, unless they are ignored.
            files = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": file["size"] > HUB_LARGE_BYTES}
                for file in fields["files"]
            ]
            return Response(200, {}, {"files": files})
        page = site + re.sub(r"^.*?/api(/models)?|/commit/[^/]*$", "", request.path)
        urls = {"commitUrl": f"{page}/commit/{_ID}", "pullRequestUrl": f"{page}/discussions/1"}
        return Response(200, {}, {"commitOid": _ID, **urls})


def _gcs(request: HttpRequest, size: int) -> Response:
    if request.method == "DELETE":
        return Response(204, {})
    bucket, _, name = request.path.partition("/storage/v1/b/")[2].partition("/o")
    if request.query.get("uploadType") == ["resumable"] and "upload_id" not in request.query:
        location = f"{_scheme(request)}://{request.host}{request.path}?uploadType=resumable&upload_id={_ID}"
        return Response(200, {"Location": location})
    if sent := re.fullmatch(r"bytes (?:\d+-(\d+)|\*)/(\d+|\*)", request.headers.get("content-range", "")):
        if sent[2] == "*" or (sent[1] and int(sent[1]) + 1 < int(sent[2])):
            return Response(308, {"Range": f"bytes=0-{sent[1] or 0}"})
        size = int(sent[2])
    # The client compares the checksums in the answer with those that it sent.
    sums = re.findall(r"(crc32c|md5)=([^,\s]+)", request.headers.get("x-goog-hash", ""))
    stored = {"kind": "storage#object", "bucket": bucket, "size": str(size), "generation": "1"}
    stored |= {"md5Hash" if kind == "md5" else kind: value for kind, value in sums}
    stored |= {"name": unquote(name[1:])} if name[1:] and "/" not in name[1:] else {}
    rewritten = {"done": True, "totalBytesRewritten": "0", "objectSize": "0", "resource": stored}
    return Response(200, {}, rewritten if "/rewriteTo/" in request.path else stored)


def _azure(request: HttpRequest) -> Response:
    """Its client accepts just one status for each operation."""
    part = request.query.get("comp", [""])[0]
    if request.method == "DELETE" or ("x-ms-copy-source" in request.headers and not part):
        return Response(201 if "x-ms-blob-type" in request.headers else 202, {"x-ms-copy-status": "success"})
    if request.method == "PATCH":
        return Response(202 if request.query.get("action") == ["append"] else 200, {})
    return Response(204 if part == "tags" else 200 if part in ("metadata", "properties", "tier") else 201, {})


def _batch(request: HttpRequest, body: bytes) -> Response:
    status = "202 Accepted" if request.is_for_azure else "204 No Content"
    parts = [
        f"--batch\r\nContent-Type: application/http\r\nContent-ID: {number}\r\n\r\n"
        f"HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n\r\n"
        for number in range(body.count(b" HTTP/1.1"))
    ]
    headers = {"Content-Type": "multipart/mixed; boundary=batch"}
    return Response(202 if request.is_for_azure else 200, headers, "".join(parts) + "--batch--")


def _scheme(request: HttpRequest) -> str:
    """For an address in an answer. The request does not say, but only an emulator is likely to have a port."""
    return "http" if ":" in request.host else "https"


def _fields(body: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        return dict(json.loads(body))
    return {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: StandIn

    def __getattr__(self, name: str) -> Any:
        """The base class looks for `do_PUT` and so on."""
        if name.startswith("do_"):
            return self._answer
        raise AttributeError(name)

    def _answer(self) -> None:
        kept, size = b"", 0
        for piece in self._body():
            kept += piece[: KEPT_BYTES - len(kept)]
            size += len(piece)
        status, headers, body = self.server.respond(
            HttpRequest.of(self.command, self.path, dict(self.headers)), kept, size
        )
        if isinstance(body, dict):
            headers, body = headers | {"Content-Type": "application/json"}, json.dumps(body)
        self.send_response(status)
        usual = {"ETag": f'"{_ID}"', "Last-Modified": self.date_time_string(), "Connection": "close"}
        for name, value in (usual | headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def _body(self) -> Iterator[bytes]:
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            yield from self._pieces(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline().partition(b";")[0].strip() or b"0", 16):
            yield from self._pieces(size)
            self.rfile.readline()
        while self.rfile.readline().strip():  # Trailers.
            pass

    def _pieces(self, size: int) -> Iterator[bytes]:
        while piece := self.rfile.read(min(size, KEPT_BYTES)):
            size -= len(piece)
            yield piece

    def log_message(self, *_: Any) -> None:
        """A request's address may hold credentials."""
