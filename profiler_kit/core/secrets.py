"""Find secrets, and keep them out of what profkit stores and prints.

A secret is known by its name (`--hf-token X`), by its place (a URL's login, a `Bearer` header) or by its vendor's
format. Once known, it is also hidden where it stands alone, as in a script's output.
"""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, Literal, TypeVar
from urllib.parse import quote, unquote

from msgspec import Struct, structs

from profiler_kit.core import shell

HIDDEN = "***"
LOGIN_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")

Item = TypeVar("Item")

_PROSE = (
    "message",
    "hint",
    "traceback",
    "text",
    "reason",
    "remarks",
    "notes",
    "observations",
    "numerics",
    "uploads",
    "recipe",
)
"""The fields of messages that may quote the user's code."""

_PASSWORDS = re.compile(
    r"\w*(password|passwd|passphrase|secret|apikey)|pwd|sas|webhook|credentials?|authorization|cookie"
)
_KEY_OWNERS = re.compile(
    r"api|access|secret|private|auth|account|client|service|session|signing|encryption|master|license|subscription"
    r"|sas|aws|azure|hf|hub|wandb|comet|neptune|kaggle|openai|anthropic"
)
_ORDINARY = re.compile(
    # Before `token` or `pass`: a tokenizer's special tokens, counts, switches, and the passes of a computation.
    r"pad|padding|[be]os|eo[dt]|unk|sep|cls|mask|special|start|stop|placeholder|initializer|instance|class|image"
    r"|max|min|num|n|per|total|use|no|first|second|last|next|one|two|single|multi|forward|backward"
)
_NO_SECRET = re.compile(
    r"|true|false|none|null|\*\*\*\d*|<[^<>]*>|\[[A-Z]+\]|\{[\w.-]+\}|\$\{[^{}]*\}"
    r"|(\.\.?|~)/.*|[\w/.-]+\.(json|ya?ml|txt|pem|key|env|ini|cfg|toml)",
    re.IGNORECASE,
)
_RANDOM = re.compile(r"(?=.{16})(.*[\W_])?(?=[^\W_]{12})(?=[^\W_]*\d)\d*[A-Za-z]|.*-[\da-f]{12}$", re.ASCII)

_NAMED = re.compile(r"""(?<![\w.-])([\w.-]{1,80}+)(?:\\?["'])?\]?( *[:=] *)|(?<![\w-])(--[\w.-]{1,80}+)( +)""")
_VALUE = re.compile(r"""\\"(.*?)\\"|"((?:[^"\\\n]|\\.)*+)"|'([^'\n]*)'|((?:[^\s&;,"']++|,(?![\w.]+[:=]))++)""")
_CODE = re.compile(r"[A-Za-z_]+[.(\[][A-Za-z_.()\[\]]*")
_PLACES = (
    re.compile(r"://((?:(?<=https://)|(?<=http://)|(?<=ray://)|[^/\s:]*:)[^/\s]*)@"),
    re.compile(r"://([\w.-]+:(?!\d+/)[^\s/]++/[^\s@]{0,60})@[\w.-]"),  # A password with a slash, as AWS's have.
    re.compile(r"[?&;](?i:[\w-]{0,40}(?:key|sig|signature))=([^&;\s\"']+)"),
    re.compile(r"[Bb]earer +((?=[\w.~+/-]*\d|[\w.~+/-]{16})[\w.~+/-]+=*)"),
    re.compile(r"""[Aa]uthorization\\?["']? *[:=] *\\?["']?\w+ +([^\s"'\\]+)"""),
    re.compile(r"BEGIN [A-Z ]*PRIVATE KEY-----((?:\\n|[\s\w+/=:,]|-(?!-))+)"),
)
_VENDORS = (
    "aws", "azure_storage_key", "discord", "github_token", "gitlab_token", "jwt", "mailchimp", "openai", "pypi_token",
    "sendgrid", "slack", "square_oauth", "stripe", "telegram_token",
)  # fmt: skip
_MORE_VENDORS = (
    "hf_[A-Za-z0-9]{34}", r"wandb_v1_\w{20}", r"sk-(?:ant|proj)-[\w-]{20}", r"github_pat_\w{20}", r"AIza[\w-]{35}",
)  # fmt: skip
_REST_OF_WORD = re.compile(r"[\w-]*")
_WINDOW = 4096
"""Some patterns take quadratic time, so none looks further ahead than this."""


class Secrets:
    """The secrets met so far: those of an environment, and of each value and command line that it has hidden."""

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        self._known = frozenset[str]().union(*(_in_variable(name, value) for name, value in environ.items()))

    def hide_text(self, text: str) -> str:
        """Hide the secrets in a message, a traceback or a log."""
        return _without(text, [*_occurrences(text, self._known), *_find(text, prose=True)])

    def hide_in(self, item: Item) -> Item:
        """Hide the secrets in a message from a process that runs the user's code."""
        hidden: Any = item
        if isinstance(item, str):
            hidden = self.hide_text(item)
        elif isinstance(item, list):
            hidden = list(map(self.hide_in, item))
        elif isinstance(item, Struct) and (names := [name for name in item.__struct_fields__ if name in _PROSE]):
            hidden = structs.replace(item, **{name: self.hide_in(getattr(item, name)) for name in names})
        return hidden

    def hide_value(self, name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self.hide_value(f"{name}.{key}", item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            if not _strength(name) and all(isinstance(item, str) for item in value):
                return self.hide_arguments(value)
            return [self.hide_value(name, item) for item in value]
        if not isinstance(value, str):
            return self._hide(str(value), [(0, len(str(value)))]) if _is_secret(name, str(value)) else value
        return self._hide(value, _in_value(name, value))

    def hide_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.hide_value(name, value) for name, value in values.items()}

    def hide_arguments(self, arguments: Iterable[str]) -> list[str]:
        """Hide the secrets in a command line, as `--name value`, `name=value` or `dotted.name value`."""
        shown, name = [], ""
        for argument in (each.encode(errors="replace").decode() for each in arguments):
            is_value = not re.match(r"--|-[A-Za-z]$", argument)
            if is_value and _is_secret(name, argument):
                shown.append(self.hide_value(name, argument))
                name = ""
            elif pair := re.fullmatch(r"([+~]*[\w.@/-]+=)(.*)", argument, re.DOTALL):
                shown.append(pair[1] + self.hide_value(pair[1], pair[2]))
                name = ""
            else:
                shown.append(self.hide_value("", argument))
                # In `--level token data`, the word is the option's value and names nothing.
                name = argument if re.fullmatch(r"-[\w.-]+|[\w-]+[._][\w.-]+|[A-Z]+|password", argument) else ""
        return [self._hide(each, []) for each in shown]

    def _hide(self, text: str, spans: list[tuple[int, int]]) -> str:
        self._known |= _spellings(text[start:end] for start, end in spans)
        # A password such as `postgres` may well be another option's ordinary value.
        return _without(text, [*spans, *_occurrences(text, filter(_RANDOM.match, self._known))])


def numbered(hidden: Any, number: int) -> Any:
    """The placeholder for a setting's secret value. The second is `***2`, so that configs differ and reveal nothing."""
    return hidden if number == 1 else json.loads(json.dumps(hidden).replace(HIDDEN, f"{HIDDEN}{number}"))


def variable_for(key: str, stored: Any) -> str | None:
    """The environment variable that gives back a value of `--arg` or `--env`, if a secret was left out of it."""
    if not (found := re.search(r"\*\*\*(\d*)", str(stored))):
        return None
    if found[0] == stored and _strength(key) != "sure":
        key += "_SECRET"  # Or a script that prints its environment would give it away.
    return re.sub(r"^(?=\d)|\W", "_", key, flags=re.ASCII) + (f"_{found[1]}" if found[1] else "")


def with_variables(stored: list[str]) -> list[str]:
    """A script's arguments, with an environment variable for each secret that was left out."""
    names = (shell.variable(f"PROFKIT_SECRET_{number}") for number in itertools.count(1))
    return [re.sub(re.escape(HIDDEN), lambda _: next(names), argument) for argument in stored]


def hide_text(text: str) -> str:
    return Secrets().hide_text(text)


def hide_uri(uri: str) -> str:
    """A URI with its login and secret parameters hidden. The rest still leads to the same server."""
    return _without(uri, [*_named(uri, prose=False), *_placed(uri)])


@lru_cache(4096)
def _strength(name: str) -> Literal["sure", "maybe", None]:
    """How strongly a name says that its value is a secret."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[-200:])]
    words = re.sub(r"(?<=\w)(token|key)\b", r" \1", " ".join(words)).replace("key id", "key").split()
    before, last = ["", "", *words][-2:]
    if name in ("PWD", "OLDPWD"):
        return None
    if _PASSWORDS.fullmatch(last) or before == "webhook" or (last == "key" and _KEY_OWNERS.fullmatch(before)):
        return "sure"
    if last in ("token", "pass", "auth"):
        is_switch = words[0] in ("use", "no") and before != "auth"  # Hugging Face's --use_auth_token takes one.
        return "maybe" if _ORDINARY.fullmatch(before) or is_switch else "sure"
    if last in ("key", "keys", "tokens", "pat", "pw") or any(map(_PASSWORDS.fullmatch, words)):
        return "maybe"
    return "maybe" if "token" in words else None


def _is_secret(name: str, value: str) -> bool:
    if not (strength := _strength(name)) or _NO_SECRET.fullmatch(value):
        return False
    if value.startswith("/") and os.path.exists("/" + value.split("/")[1]) and value[1:2] != "/":
        return False  # The path of a file of credentials. A secret may start with a slash too.
    if re.search(r"(?i)(token|pass|auth)=?$", name) and re.fullmatch(r"-?\d{1,5}(\.\d+)?|\d+000", value):
        return re.search(r"(?i)[a-z][_-]?pass=?$", name) is not None and strength == "sure"
    return strength == "sure" or bool(_RANDOM.match(value[:200]))


def _in_value(name: str, value: str) -> list[tuple[int, int]]:
    return [(0, len(value))] if _is_secret(name, value) else list(_find(value, prose=False))


@lru_cache(4096)
def _in_variable(name: str, value: str) -> frozenset[str]:
    return _spellings(value[start:end] for start, end in _in_value(name, value))


def _find(text: str, *, prose: bool) -> Iterator[tuple[int, int]]:
    yield from _named(text, prose=prose)
    yield from _placed(text)
    for pattern in _vendor_formats() if len(text) >= 20 else ():
        starts = range(0, len(text), _WINDOW * 3 // 4)
        for found in (each for start in starts for each in pattern.finditer(text, start, start + _WINDOW)):
            rest = _REST_OF_WORD.match(text, found.end(), found.end() + _WINDOW)
            if rest and not text[found.start() - 1 : found.start()].isalnum():
                yield found.start(), rest.end()


def _named(text: str, *, prose: bool) -> Iterator[tuple[int, int]]:
    done = 0
    for found in _NAMED.finditer(text):
        name, between = found[1] or found[3], found[2] or found[4]
        if found.end() < done or not _strength(name):
            continue
        if not (value := _VALUE.match(text, found.end(), found.end() + _WINDOW)):
            continue
        start, end = value.span(value.lastindex or 0)
        if bare := value[4]:
            bare = bare.rstrip(",)]}") if bare[0] not in "[{$" else bare
            end = start + len(bare)
            if bare.startswith(("--", "{")) or bare.lower() in ("bearer", "basic"):
                continue
            # Such as "invalid token: expired", or `login(token=args.token)` in a traceback.
            if prose and (_CODE.fullmatch(bare) or (between != "=" and re.fullmatch(r"[A-Za-z_.]{,19}", bare))):
                continue
        if _is_secret(name, text[start:end]):
            yield start, (done := end)


def _placed(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _PLACES:
        yield from (found.span(1) for found in pattern.finditer(text) if not _NO_SECRET.fullmatch(found[1]))


@cache
def _vendor_formats() -> list[re.Pattern[str]]:
    """The token patterns of detect-secrets. Its scans are not used: they would send what they find to the vendor."""
    patterns = list(map(re.compile, _MORE_VENDORS))
    for module in (import_module(f"detect_secrets.plugins.{name}") for name in _VENDORS):
        for detector in vars(module).values():
            if isinstance(detector, type) and detector.__module__ == module.__name__:
                patterns += getattr(detector, "denylist", ())
    return patterns


def _spellings(secrets: Iterable[str]) -> frozenset[str]:
    """As a program may print them: escaped, a line at a time, or only a login's password or a header's token."""
    parts = set()
    for secret in secrets:
        parts |= {secret, *(line for line in secret.splitlines() if len(line) >= 16)}
        if found := re.fullmatch(r"(?:[\w.@-]*:|Bearer |Basic )(.+)", secret):
            parts.add(found[1])
    forms = (
        form
        for part in parts
        for form in (part, repr(part)[1:-1], json.dumps(part)[1:-1], unquote(part), quote(part, "", errors="replace"))
    )
    return frozenset(form for form in forms if len(form) > 3)


def _occurrences(text: str, secrets: Iterable[str]) -> Iterator[tuple[int, int]]:
    for secret in filter(text.__contains__, secrets):
        # A short one counts only as a whole word: 1234 is no secret in 0.12345.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<![^\W_])(?<!\d\.){re.escape(secret)}(?![^\W_])"
        yield from (found.span() for found in re.finditer(pattern, text))


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    pieces, done = list[str](), 0
    for start, end in sorted(spans):
        if start > done or not pieces:
            pieces += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join([*pieces, text[done:]])
