"""An env's keyword arguments as one word, such as `speed=2+theme=night`. Nothing in it is ever run as code."""

import ast
import json
import re
import warnings
from typing import Any

from envs.names import Refusal, plain_name

MAX_CHARACTERS = 1000
SEPARATOR = r"[\s,+]"
KEY = r"[A-Za-z_]\w*"
QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*" """.strip()
# A value runs to the next `key=` that is outside quotes, so it may hold separators itself: `colour=(0, 0, 90)`.
PAIR = re.compile(rf"({KEY})\s*=((?:{QUOTED}|.)*?)(?:{SEPARATOR}+(?={KEY}\s*=)|{SEPARATOR}*$)", re.DOTALL)
BARE_TEXT = re.compile(r"""[^\s,+='"()\[\]{}]+""")


def read_value(text: str) -> Any:
    """A number, a truth value, None, quoted text, or a list, tuple or dict of those. Anything else is text."""
    if text.lower() in ("true", "false"):  # as text, `false` would be true
        return text.lower() == "true"
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of text such as `1in2` before it rejects it
            value = ast.literal_eval(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, SyntaxError, TypeError):
        return text
    return text if "#" in text and BARE_TEXT.fullmatch(text) else value  # to Python, the rest is a comment


def write_value(value: Any) -> str:
    if isinstance(value, str) and BARE_TEXT.fullmatch(value) and read_value(value) == value:
        return value
    return repr(value)


def read_keywords(text: str, default: str) -> dict[str, Any]:
    """`theme=night, speed=2` as a dict. The default's name stands for no keywords."""
    if len(text) > MAX_CHARACTERS:
        raise Refusal(f"{text[:20]!r}... is over {MAX_CHARACTERS:,} characters, the limit: use fewer keywords")
    if plain_name(text) in ("", default):
        return {}
    keywords: dict[str, Any] = {}
    rest = text.strip()
    while rest:
        pair = PAIR.match(rest)
        if not pair:
            raise Refusal(f"{text!r} is not KEY=VALUE: use {default}, or the env's keywords, as in size=8+theme=night")
        key = pair[1]
        written = pair[2].strip()
        if key in keywords:
            raise Refusal(f"{text!r} gives {key} twice: keep one")
        keywords[key] = read_value(written)
        if keywords[key] == written and not BARE_TEXT.fullmatch(written):
            raise Refusal(f"cannot read {written!r} as the value of {key}: use a word, a Python literal or quoted text")
        rest = rest[pair.end() :]
    return keywords


def keywords_name(text: str, default: str) -> str:
    """The one spelling of a visual or a task: `theme='night', speed=2` is `speed=2+theme=night`."""
    keywords = read_keywords(text, default)
    return "+".join(f"{key}={write_value(keywords[key])}" for key in sorted(keywords)) or default
