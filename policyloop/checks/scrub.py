"""Takes credentials out of error text and logs.

Text is searched as UTF-8 bytes, because RE2 cannot take a str that holds a lone surrogate.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

import re2

REDACTED = "[redacted]"
_MARK = REDACTED.encode()
_MAX_DEPTH = 100
_MAX_PASSES = 5
_MAX_COLLECTION_BYTES = 2000

_Span = tuple[int, int]

_START = r"(?:\b|\\[nrt]|%3[Dd]|%20)"
_VENDOR_KEYS = (
    r"sk-(?:ant|proj|live|test)-[\w-]{6,}|sk-[\w-]{0,20}[A-Za-z0-9]{20}[\w-]*|[sr]k_(?:live|test)_\w{8,}|whsec_\w{16,}"
    r"|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}|(?:xox[abeprs]|xapp)-[\w-]{10,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{20,}|SG\.[\w-]{16,}\.[\w-]{16,}"
    r"|(?:npm|hf|gsk|shpat|dop_v1|lin_api)_[A-Za-z0-9]{30,}|pypi-AgE[\w-]{30,}|hv[sb]\.[\w-]{20,}"
)
_JWT = r"(eyJ[\w-]{8,}\.[\w-]*(?:\.[\w-]+)+)"
_URL_PASSWORD = r"""://[^\s:/?#"'<>\[]*:([^\s/"<>?]+(?:\?[^\s/"<>=]*)?)@"""
# In each shape, the one group is the credential.
_SHAPES = (
    rf"{_START}({_VENDOR_KEYS})",
    r"(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:(?:[^-]|-[^-])*-----END [A-Z ]*-----|(?:[\w+/=\s]|\\+[nr])*))",
    _URL_PASSWORD,
    r"https?://([\w-]{20,})@",
    r"(?i:[?&;](?:sig|signature|x-amz-signature|x-goog-signature|hmac)=)([\w%+/=.~-]{8,})",
    r"[?&](?:key|code)=([\w%+/=.~-]{20,})",
    r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})",
    r"api\.telegram\.org/bot(\d+:[\w-]{20,})",
    rf"{_START}[Bb]earer +([\w.~+/-]{{20,}}=*|[\w.~+/-]*\d[\w.~+/-]{{5,}}=*|[\w.~+/-]{{5,}}\d[\w.~+/-]*=*)",
    r"""\bcurl\b[^\n]{0,80}? (?:-u|--user) +["']?[^\s:]+:([^\s"']+)""",
)
# A name that may be a secret's, and what joins it to its value.
_LABEL = (
    r"(?i)(?:pass(?:word|wd|phrase)?|pwd|secret|token|key(?:_base)?|credential|auth(?:orization)?|cookie|sess(?:ion_?)?id)"
    r"""s?(\\*["']?\]?[ \t]*(?:=>|:=|[:=])[ \t]*|\\*["'], ?| provided: |[ >])"""
)
_VALUES = (
    r"""(?:SecretStr\(|[bu])?(?:"((?:[^"\\\n]|\\.)*)|'((?:[^'\\\n]|\\.)*))""",
    r"""b?\\"((?:[^"\\\n]|\\[^"\\\n]|\\\\\\?.)*)""",  # JSON within JSON
    r"""b?\\+["']([^"'\\\n]*)""",
    r"(<[\w -]+>|\{\{ ?[\w.]+ ?\}\}|\$\{\w+\})",
    r"""((?:\[redacted\]|[^\s"'\\,;&)}\]>])(?:[^\s"'\\,;&]*[^\s"'\\,;&)}>.])?)""",
)
_COLLECTION = r"""[\[{(]\s*(?:\\*["'\[\]{})]|\w+: )"""
_AUTHORIZATION = r"""(?i:basic|bearer|token|negotiate|ntlm|apikey|bot) +([^\s"'\\,;]+)|([\w-]+ +\w+=[^\r\n]*)"""
_COOKIES = r"""([^\s="']+=[^\s"'\\]*(?: [^\s="']+=[^\s"'\\]*)*)"""

_SECRET_NAME = re.compile(
    r"(?:password|passwd|passphrase|secret|token|credential|(?:^|_)(?:pwd|auth|authorization|cookie)"
    r"|(?:db|user|admin|root|smtp|mail|ftp|ssh|sql|redis|proxy)_?pass|(?:php|j|^)sess(?:ion)?id"
    r"|(?:api|secret|private|access|signing|encryption|account|master|client|subscription|app|license|auth|service)"
    r"_?key(?:_base)?)s?$"
)
_HARMLESS_NAME = re.compile(r"(?:page|next|continuation|pagination|sync|cursor|idempotency|[be]os|pad|stop)_?tokens?$")
_EVERYDAY_NAME = re.compile(r"(?:token|auth|authorization|credentials?|cookies?|secrets?|pwd|.*tokens)")
_NO_SECRET = re.compile(
    r"(?i)|null|none|nil|true|false|yes|no|on|off|undefined|required|missing|invalid|expired|empty|unset|enabled"
    r"|disabled|str|string|bearer|basic|\W{1,3}|[*x.]+|\[redacted\]|<[\w -]+>"
    r"|\$(?-i:[A-Z_]+)|\$\{\w+\}|\{\{? ?[\w.]+ ?\}\}?"
)
_STOCK_PASSWORDS = re.compile(
    r"(?i)password|postgres(?:ql)?|secret|testing|example|default|localhost|rabbitmq|mongodb|docker|development"
    r"|production|placeholder|unused|database|private|public|\d{,7}"
)


@cache
def _builtin(pattern: str) -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.log_errors = False
    return re2.compile(pattern.encode(), options)


@lru_cache(maxsize=256)
def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(_encode(pattern), options)
    except re2.error as error:
        raise ValueError(f"{pattern!r} is not a valid RE2 pattern: {_decode(error.args[0])}") from None


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


class Scrubber:
    """Hides credential shapes, the given `secrets` (as they are, escaped or URL-encoded), and matches of `patterns`."""

    def __init__(self, secrets: Iterable[str] = (), patterns: Iterable[str] = ()) -> None:
        self._secrets = {_encode(form) for secret in secrets if secret.strip() for form in _spellings(secret)}
        self._patterns = [_compile(pattern) for pattern in patterns]

    def text(self, text: str) -> str:
        data = _encode(text)
        for _ in range(_MAX_PASSES):  # hiding one credential can lay bare the start of the next
            spans = list(_credentials(data))
            spans += [span for secret in self._secrets if secret in data for span in _occurrences(secret, data)]
            spans += [match.span() for pattern in self._patterns for match in pattern.finditer(data)]
            if (hidden := _hide(data, [(start, end) for start, end in spans if start < end])) == data:
                break
            data = hidden
        return _decode(data)

    def value(self, value: Any, _depth: int = 0) -> Any:
        """A scrubbed copy of a JSON value, in which the values of secret-named keys are hidden as well."""
        if value is None or isinstance(value, int | float):
            return value
        if not isinstance(value, Mapping | list | tuple):
            return self.text(str(value))
        if _depth >= _MAX_DEPTH:
            return "[nested too deeply]"
        if not isinstance(value, Mapping):
            return [self.value(item, _depth + 1) for item in value]
        return {
            self.text(str(key)): REDACTED if _is_secret_field(str(key), item) else self.value(item, _depth + 1)
            for key, item in value.items()
        }


def find_credential(text: str) -> _Span | None:
    """Where the first credential in the text starts and ends."""
    data = _encode(text)
    span = min(_credentials(data), default=None)
    return span and (len(_decode(data[: span[0]])), len(_decode(data[: span[1]])))


def secret_values(environ: Mapping[str, str]) -> list[str]:
    """The secrets in an environment, less those so short or common that hiding them would mangle ordinary text."""
    found = []
    for variable, value in environ.items():
        name, value = _snake_case(variable), value.strip()
        is_path = re.fullmatch(r"(?:~|\.*)(?:/[a-z0-9_.-]+)+/?|[A-Za-z]:\\.*", value)
        maybe = re.search(r"(?:^|_)(?:key|pass|pat|tokens?|secret|password|salt|webhook)(?:_|$)", name)
        surely = (_is_secret_name(name) and not name.endswith("tokens")) or name.endswith("_pass")
        is_pointer = is_path or re.search(r"^(?:old)?pwd$|_(?:file|path|dir|name|id|url|uri|endpoint|sock)$", name)
        if not is_pointer and (surely or (maybe and _is_opaque(value))):
            found.append(value)
        if "=" in value or "://" in value:  # a URL or a connection string
            data = _encode(value)
            inside = [_decode(data[start:end]) for start, end in _credentials(data)]
            found += [*inside, *map(unquote, inside)]
    usable = (v for v in found if len(v) >= 6 and not _NO_SECRET.fullmatch(v) and not _STOCK_PASSWORDS.fullmatch(v))
    return list(dict.fromkeys(usable))


def _spellings(secret: str) -> set[str]:
    data = _encode(secret)
    return {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(data), quote(data, safe=""), quote_plus(data)}


def _occurrences(part: bytes, data: bytes) -> Iterator[_Span]:
    end = 0
    while (start := data.find(part, end)) >= 0:
        yield start, (end := start + len(part))


def _hide(data: bytes, spans: list[_Span]) -> bytes:
    if not spans:
        return data
    kept: list[bytes] = []
    position = 0
    for start, end in sorted((*spans, *_occurrences(_MARK, data))):  # a match within a mark leaves the mark as it is
        if start > position or not kept:
            kept.append(data[position:start])
        position = max(position, end)
    return _MARK.join([*kept, data[position:]])


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]", "_", name[-64:]).lower().strip("_")


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def _is_secret_field(key: str, value: object) -> bool:
    name = _snake_case(key)
    if value is None or isinstance(value, bool) or (name.endswith("tokens") and isinstance(value, int | float)):
        return False
    return _is_secret_name(name)


def _is_opaque(value: str) -> bool:
    """Whether it looks generated, unlike a word, a number or an identifier."""
    mixed = re.search(r"[0-9][A-Za-z]|[A-Za-z][0-9]|[a-z][A-Z]{2}", value)
    return " " not in value and len(value) >= (12 if mixed else 32)


def _credentials(data: bytes) -> Iterator[_Span]:
    for pattern in ("|".join(_SHAPES), _JWT):
        for match in _builtin(pattern).finditer(data):
            if not _NO_SECRET.fullmatch(_decode(match[match.lastindex])):
                yield match.span(match.lastindex)
    position = 0
    while label := _builtin(_LABEL).search(data, position):
        spans = list(_labelled(data, label.start(1), label.end()))
        yield from spans
        position = spans[-1][1] if spans else label.end()


def _labelled(data: bytes, name_end: int, start: int) -> Iterator[_Span]:
    """The secrets in the value at `start`, if the name before it says that it holds any."""
    before, joint = data[max(0, name_end - 64) : name_end].decode("latin-1"), data[name_end:start].decode()
    written = re.split(r"[^\w.-]|(?<=\\)[nrt]", before, flags=re.ASCII)[-1]
    lead = before.removesuffix(written)
    name = _snake_case(f"{lead}key" if written.lower() == "key" and lead.endswith(" ") else written)  # "API key: "
    if not _is_secret_name(name) or not _is_assignment(lead, written, joint):
        return
    if name == "pwd" and data.startswith(b"/", start):
        return
    if _builtin(_COLLECTION).match(data, start, start + 80):
        yield from _in_collection(data, start)
        return
    header = _COOKIES if name.endswith("cookie") else _AUTHORIZATION if name.endswith("authorization") else None
    pattern = r"([^<\n]*)</" if joint == ">" else "|".join(filter(None, (header, *_VALUES)))
    if match := _builtin(pattern).match(data, start):
        span = match.span(match.lastindex)
        value = _decode(data[slice(*span)])
        # Before an unquoted word, "token: " may well be the start of a sentence.
        prose = joint in (": ", " ") and (span[0] == start or bool(re.search(r"[A-Za-z] $", lead)))
        goes_on = re.match(rb" [A-Za-z'\"`]", data[span[1] : span[1] + 2])
        if _is_secret_value(name, value, prose, bool(goes_on)):
            yield span


def _is_assignment(lead: str, name: str, joint: str) -> bool:
    if joint == " " or "," in joint:  # an option of a command, or a pair in a list of headers
        return name.startswith("--") or ("," in joint and bool(re.search(r"\(b?\\*[\"']$", lead)))
    if joint == ">":
        return bool(re.search(r"<(\w+:)?$", lead))
    return not (lead.endswith("/") and joint.startswith(":"))  # a path, then a line number or a message


def _is_secret_value(name: str, value: str, prose: bool, goes_on: bool) -> bool:
    if _NO_SECRET.fullmatch(value):
        return False
    if name.endswith("tokens"):
        return _is_opaque(value)
    word = re.fullmatch(r"[A-Za-z][a-z]{,18}:?", value)
    if prose and _EVERYDAY_NAME.fullmatch(name):
        return not word and len(value) >= 6
    return not (prose and word and goes_on)


def _in_collection(data: bytes, start: int) -> Iterator[_Span]:
    """The strings of a list, tuple or dict, up to its first closing bracket, that are neither keys nor plain words."""
    end = _builtin(r"(?:\[redacted\]|[^\]})])*").match(data, start, start + _MAX_COLLECTION_BYTES).end()
    for match in _builtin(r"""["']([^"'\\]*)\\*["'](\s*:)?""").finditer(data, start, end):
        plain = match[1] == _MARK or re.fullmatch(rb"[A-Za-z][a-z_]{,15}(?: .*)?", match[1])
        if not match[2] and len(match[1]) >= 6 and not plain:
            yield match.span(1)
