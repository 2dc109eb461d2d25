"""Read values as people type them."""

import difflib
import json
import math
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from profiler_kit.core import limits
from profiler_kit.core.errors import ProfkitError

Reader = Callable[[Any, str], Any]
"""Checks a value, given the flag to name in an error."""

_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def fold(name: str) -> str:
    """The spelling that two names share when only case, spaces, `-` and `_` differ."""
    return name.strip().casefold().replace("-", "_")


def match(name: str, choices: Iterable[str]) -> str | None:
    """The choice that `name` spells. An exact spelling wins."""
    choices = list(choices)
    if name.strip() in choices:
        return name.strip()
    return next((choice for choice in choices if fold(choice) == fold(name)), None)


def suggest(name: str, choices: Iterable[str], otherwise: str | None = None) -> str:
    folded = {fold(choice): choice for choice in choices}
    if close := difflib.get_close_matches(fold(name), folded, n=1):
        return f"Did you mean {folded[close[0]]}?"
    return otherwise or f"Choose from {', '.join(folded.values())}."


def pick(value: object, choices: Iterable[str], what: str) -> str:
    choices = list(choices)
    if found := match(str(value), choices):
        return found
    raise ProfkitError(f"Unknown {what} {str(value).strip()!r}.", suggest(str(value), choices))


def choice(*choices: str, **aliases: str) -> Callable[[Any, str], str]:
    def read(value: Any, flag: str) -> str:
        return aliases.get(fold(str(value))) or pick(value, choices, flag.removeprefix("--").replace("-", " "))

    return read


def one_text(value: Any, flag: str) -> str:
    if isinstance(value, list | tuple | dict) or not str(value).strip():
        raise ProfkitError(f"{flag} needs one value, not {value!r}.")
    return str(value).strip()


def split_list(text: str) -> list[str]:
    """Split on the commas that are outside brackets and quotes."""
    parts, current, closers = [], "", list[str]()
    for char in text:
        quoted = bool(closers) and closers[-1] in "'\""
        if closers and char == closers[-1]:
            closers.pop()
        elif not quoted and char in _BRACKETS:
            closers.append(_BRACKETS[char])
            if len(closers) > limits.MAX_DEPTH:
                raise limits.too_deep(f"The value {text[:20]}...")
        elif not quoted and char in "'\"" and (closers or not current.strip()):
            closers.append(char)
        elif char == "," and not closers:
            parts.append(current.strip())
            current = ""
            continue
        current += char
    limits.check_size(parts, f"The list {text[:20]}...")
    return [*parts, current.strip()]


def split_values(text: str, flag: str) -> list[str]:
    """Split a list of values, and refuse one such as 1,024, whose comma was meant to separate thousands."""
    if found := re.search(r"(?:^|,)\s*([1-9]\d{0,2}),(0\d\d)\s*(?:,|$)", text):
        hint = f"Write {found[1]}{found[2]} for one value, or {found[1]},{int(found[2])} for two."
        raise ProfkitError(f"{flag} {text.strip()} is ambiguous, since a comma separates values.", hint)
    return split_list(text)


def unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def literal(text: str) -> Any:
    """`3` is a number, `true` a boolean, `[1,2]` a list, and the rest text."""
    text = text.strip()
    if text.casefold() in _WORDS:
        return _WORDS[text.casefold()]
    if text[:1] + text[-1:] in ("[]", "()"):
        return [literal(part) for part in split_list(text[1:-1]) if part]
    for read in (int, float, json.loads):
        try:
            value = read(text)
        except ValueError:
            continue
        except RecursionError:
            raise limits.too_deep(f"The value {text[:20]}...") from None
        if not isinstance(value, float) or math.isfinite(value):
            return value
    return unquote(text)


def number(value: object, what: str, *, least: float, most: float = 1e9, unit: str = "") -> float:
    try:
        text = str(value).strip().removesuffix(unit)
        result = float(text.replace(",", "") if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text) and not unit else text)
    except ValueError:
        raise ProfkitError(f"{what} must be a number, not {value!r}.") from None
    if not least <= result <= most:
        bound = f"at most {most:,.0f}" if result > most else f"at least {least:g}"
        raise ProfkitError(f"{what} must be {bound}{unit}, not {value}.")
    return result


def seconds(value: object, what: str) -> float:
    """Read a duration, such as 90, 90s, 2m, 1.5 h or 1m30s."""
    text, part = (
        str(value).strip().lower(),
        r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*",
    )
    total: object = value
    if re.fullmatch(f"(?:{part})+", text):
        sizes = {"ms": 0.001, "h": 3600, "m": 60, "s": 1}
        total = sum(float(count) * (sizes.get(unit) or sizes[unit[0]]) for count, unit in re.findall(part, text))
    elif re.search("[^-+.e0-9_]", text.removesuffix("s").strip()):
        raise ProfkitError(f"{what} must be a number, not {value!r}.", "Give seconds, or a unit, as in 90s or 2m.")
    return number(total, what, least=0.001, most=1e6, unit="s")


def rate(value: object, what: str, unit: str) -> float:
    """Read a rate of `unit` a second, such as 3.1e14, 312T, 312 TFLOP/s or 2039GB/s."""
    found = re.fullmatch(rf"(.+?)\s*([kmgtp]?)(?:{unit}(?:s|/s|ps)?)?", str(value).strip(), re.IGNORECASE)
    size = number(found[1] if found else value, what, least=0, most=1e21) * 1000 ** " kmgtp".index(
        (found and found[2].lower()) or " "
    )
    if size < 1e6:
        raise ProfkitError(
            f"{what} {value} is under a million a second.", f"Give its unit, as in {value}T or {value}G."
        )
    return size


def whole_number(value: object, what: str, *, least: int, most: float = 1e9) -> int:
    result = number(value, what, least=least, most=most)
    if not result.is_integer():
        raise ProfkitError(f"{what} must be a whole number, not {value}.")
    return int(result)


def count(least: int, most: float = 1e9) -> Reader:
    return partial(whole_number, least=least, most=most)


def boolean(value: object, what: str) -> bool:
    word = fold(str(value))
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ProfkitError(f"{what} must be true or false, not {value!r}.")


def percentage(value: object, what: str) -> float:
    """Read a percentage as a fraction: `5%` and `5` are both 0.05."""
    percent = number(value, what, least=0, most=1000, unit="%")
    if 0 < percent < 1 and "%" not in str(value):
        raise ProfkitError(f"{what} {value} is ambiguous.", f"Write {percent * 100:g}% or {percent:g}%.")
    return percent / 100


def byte_size(value: object, what: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?", str(value).strip().casefold())
    if found and len(found[1]) < 20:
        power = " kmgt".index(found[2] or " ")
        if (size := int(float(found[1]) * (1024 if found[3] else 1000) ** power)) >= 10**6:
            return size
    raise ProfkitError(f"{what} must be a size of 1MB or more, not {value!r}.", "Write it like 4GB or 512MiB.")


def absolute_uri(uri: str) -> str:
    """Make an SQLite store's URI absolute, so that it holds in another folder too."""
    if uri.startswith("sqlite:///") and not uri.startswith("sqlite:////"):
        from sqlalchemy import make_url  # Which characters of a path are escaped depends on its version.

        url = make_url(uri)
        return url.set(database=os.path.join(os.getcwd(), url.database or "")).render_as_string()
    return uri
