"""Which HTTP requests write to a store, and to which kind of store."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

_WRITING_METHODS = ("PUT", "PATCH", "DELETE", "MKCOL", "MOVE", "COPY", "PROPPATCH")
_S3_WRITES = {"uploads", "uploadId", "delete"}
_GCS_PATH = re.compile(r"/storage/v1/b(/|$)|/batch/storage/v1")
_HUB_PATH = re.compile(r"/api/(repos|models|datasets|spaces|kernels|buckets|collections|(scheduled-)?jobs)(/|$)")
_HUB_QUERY = re.compile(r"/paths-info(/[^/]+)?$")
_BUCKET_HOST = re.compile(r"(^|\.)(s3([.-].+)?\.amazonaws|storage\.googleapis)\.com(:|$)")


class HttpRequest(NamedTuple):
    method: str
    path: str
    query: dict[str, list[str]]
    headers: dict[str, str]
    """With names in lower case."""

    @classmethod
    def of(cls, method: str, target: str, headers: dict[str, str]) -> "HttpRequest":
        """`target` is a path with its query, or a whole URL."""
        url = urlsplit(f"//host{target}" if target.startswith("/") else target)
        lower = {name.lower(): value for name, value in headers.items()}
        return cls(method.upper(), url.path, parse_qs(url.query, keep_blank_values=True), lower)

    @property
    def host(self) -> str:
        return self.headers.get("host", "")

    @property
    def is_for_s3(self) -> bool:
        """Or for another store that speaks its protocol."""
        signed = self.headers.get("authorization", "").startswith("AWS")
        return signed or bool(self.query.keys() & _S3_WRITES)

    @property
    def is_for_gcs(self) -> bool:
        return bool(_GCS_PATH.search(self.path))

    @property
    def is_for_azure(self) -> bool:
        return "x-ms-version" in self.headers or {"sv", "sig"} <= self.query.keys()

    @property
    def is_for_hub(self) -> bool:
        return "hf_hub/" in self.headers.get("user-agent", "") or self.host in ("huggingface.co", "hf.co")

    @property
    def writes(self) -> bool:
        if self.method in _WRITING_METHODS:
            # A cloud machine gets its credentials with this PUT, and can read nothing without them.
            return not (self.method == "PUT" and self.path == "/latest/api/token")
        if self.method != "POST":
            return False
        if self.is_for_hub and _HUB_PATH.search(self.path):
            return not _HUB_QUERY.search(self.path)
        is_form = self.headers.get("content-type", "").startswith("multipart/form-data")
        return bool(
            self.query.keys() & _S3_WRITES
            or (is_form and _BUCKET_HOST.search(self.host))  # A presigned POST.
            or "x-goog-resumable" in self.headers
            or self.is_for_gcs
            or (self.is_for_azure and self.query.get("comp") == ["batch"])
        )
