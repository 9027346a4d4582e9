"""Knows the secrets in this process's environment and settings, and keeps them out of all that leaves it.

Settings leave through `concealed`. Text that others wrote, such as errors and tools' results, passes `scrubbed`.
"""

import base64
import os
import re
from typing import Any
from urllib.parse import unquote

MASK = "***"
_SHORTEST = 6  # characters. A shorter secret is left out of settings, but would be found all over in text
_PART_MASK = "***SECRET***"  # in a setting that only its text shows to hold one, so that it is known when read back
_SECRET_VARIABLE = re.compile(
    r"(?i)(?:(?:.*_)?(?:key|token|pass|credentials?|auth)|.*(?:apikey|secret|passw(?:or)?d))(?:_?\d+)?"
)
_MAY_BE_SECRET = re.compile(r"(?i)key|token|secret|pass|credential|auth")  # in a name, if the value looks like a key
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}")
_ISSUED_KEY = re.compile(r"(?:sk-|hf_|gh[pous]_|github_pat_|glpat-|gsk_|xai-|xox[bp]-|AKIA|AIza)[\w-]{16,}")
# Not `key` or `stop_token`, which name a column and a piece of text.
_SECRET_NAME = (
    r"(?:[\w-]*[_-])?(?:(?:api|access|private|secret|judge|openai|subscription)[_-]?key|secret|pass(?:word|wd)"
    r"|auth|authorization|credentials?|(?:api|auth|access|bearer|github|hf|hub|judge)[_-]?token)|token"
)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^\s/]+(?=@)")
# In a URL's query or on a command line: ?key=..., API_KEY=... or --token ...
_NAMED_SECRET = re.compile(
    rf"(?i)([?&](?:{_SECRET_NAME}|key|sig)=|(?<![^\s:])(?:{_SECRET_NAME})=|--(?:{_SECRET_NAME}) )([^\s&]+)"
)

_secrets: set[str] = set()
_pattern = re.compile("(?!)")
_as_written: dict[str, str] = {}  # each setting that `${oc.env:...}` has filled in, by its value


def learn_environment() -> None:
    """Starts afresh, from the variables whose names say that they are secret, and from the passwords of proxies."""
    _secrets.clear()
    _as_written.clear()
    for name, value in os.environ.items():
        if (_SECRET_VARIABLE.fullmatch(name) or _is_a_key(name, value)) and not os.path.exists(value):
            keep_secret(value)
        for password in _PASSWORD_IN_URL.findall(value):
            _keep_password(password)
    keep_secret("")


def keep_secret(value: str) -> None:
    """By its words, since an error may show it with its line breaks escaped."""
    global _pattern
    _secrets.update(
        word for word in value.split() if len(word) >= _SHORTEST and not re.match(r"(?i)bearer$|\$\{", word)
    )
    # A password such as "postgres" is no part of "postgresql".
    each = (re.escape(word) + "(?![a-z])" * word.isalpha() for word in sorted(_secrets, key=len, reverse=True))
    _pattern = re.compile("|".join(each) or "(?!)")


def _is_a_key(name: str, value: str) -> bool:
    return bool(
        _ISSUED_KEY.fullmatch(value.strip()) or (_MAY_BE_SECRET.search(name) and _LIKE_A_KEY.fullmatch(value.strip()))
    )


def _keep_password(user_and_password: str) -> None:
    password = user_and_password.partition(":")[2] or user_and_password
    keep_secret(f"{password} {unquote(password)} {base64.b64encode(unquote(user_and_password).encode()).decode()}")


def known_secrets() -> str:
    """For `keep_secret` in another process."""
    return " ".join(_secrets)


def learn_setting(name: str, written: Any, value: Any) -> None:
    """Takes note of a setting that may hold a secret, as the user wrote it and as it was resolved."""
    if isinstance(value, dict):
        for key, each in value.items():
            learn_setting(str(key), written.get(key) if isinstance(written, dict) else None, each)
    elif isinstance(value, list):
        for place, each in enumerate(value):
            learn_setting(name, written[place] if isinstance(written, list) else None, each)
    elif isinstance(value, str):
        if is_secret_name(name) or _is_a_key(name, value):
            keep_secret(value)
        for password in _PASSWORD_IN_URL.findall(value):
            _keep_password(password)
        for _, secret in _NAMED_SECRET.findall(value):
            keep_secret(secret)
        if isinstance(written, str) and set(re.findall(r"\$\{\s*([\w.]*)", written)) == {"oc.env"}:
            _as_written[value] = written
            if _LIKE_A_KEY.fullmatch(value.strip()):
                keep_secret(value)


def is_secret_name(name: str) -> bool:
    return bool(re.fullmatch(_SECRET_NAME, name, re.IGNORECASE))


def concealed(name: str, value: Any) -> Any:
    """A setting as it may be stored and shown: with `${oc.env:...}` unresolved, and any other secret masked."""
    if isinstance(value, dict):
        return {key: concealed(str(key), each) for key, each in value.items()}
    if isinstance(value, list):
        return [concealed(name, each) for each in value]
    if not isinstance(value, str) or not value:
        return value
    value = _as_written.get(value, value)
    if is_secret_name(name) and "${oc.env:" not in value:
        return MASK

    def masked(secret: str) -> str:
        return secret if "${oc.env:" in secret else MASK

    value = _PASSWORD_IN_URL.sub(lambda found: masked(found[0]), value)
    return _pattern.sub(_PART_MASK, _NAMED_SECRET.sub(lambda found: found[1] + masked(found[2]), value))


def is_masked(name: str, value: Any) -> bool:
    """Whether a setting was read back from where `concealed` has taken a secret out of it."""
    if isinstance(value, dict):
        return any(is_masked(str(key), each) for key, each in value.items())
    if isinstance(value, list):
        return any(is_masked(name, each) for each in value)
    text = str(value)
    found = *_PASSWORD_IN_URL.findall(text), *(secret for _, secret in _NAMED_SECRET.findall(text))
    return MASK in found or _PART_MASK in text or (text == MASK and is_secret_name(name))


def scrubbed(text: str) -> str:
    return _pattern.sub(MASK, text)


def scrubbed_message(text: str) -> str:
    """One of our own messages, which may quote a URL that was refused before its password became known."""
    return _PASSWORD_IN_URL.sub(lambda found: found[0] if "${" in found[0] else MASK, scrubbed(text))
