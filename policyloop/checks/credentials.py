"""Finds credentials in text: by their own shape, by the place where a command takes one, or by the name before them.

Text is searched as UTF-8 bytes, because RE2 cannot take a str that holds a lone surrogate.
"""

import re
from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any

import re2

REDACTED = "[redacted]"
MARK = REDACTED.encode()
_MAX_COLLECTION_BYTES = 2000

Span = tuple[int, int]

_START = r"(?:\b|\\[nrt]|%3[Dd]|%20)"
_VENDOR_KEYS = (
    r"sk-(?:ant|proj|live|test)-[\w-]{6,}|sk-[\w-]{0,20}[A-Za-z0-9]{20}[\w-]*|[sr]k_(?:live|test)_\w{8,}|whsec_\w{16,}"
    r"|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}|(?:xox[abeprs]|xapp)-[\w-]{10,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{20,}|SG\.[\w-]{16,}\.[\w-]{16,}"
    r"|(?:npm|hf|gsk|shpat|dop_v1|lin_api)_[A-Za-z0-9]{30,}|pypi-AgE[\w-]{30,}|hv[sb]\.[\w-]{20,}"
    r"|(?:ck|cs|shpss|shpca|r8|ntn|sbp|sb_secret|dckr_pat|glsa)_[A-Za-z0-9]{30,}"
    r"|(?:xai|pplx|tvly|key)-[A-Za-z0-9]{32,}"
    r"|sq0(?:atp|csp)-[\w-]{22,}|pat-(?:na|eu)1-[\w-]{30,}|ATATT3[\w=-]{30,}|dapi[0-9a-f]{32}|[0-9a-f]{32}-us\d+\b"
)
_JWT = r"(eyJ[\w-]{8,}\.[\w-]*(?:\.[\w-]+)+)"
_URL_PASSWORD = r"""://[^\s:/?#"'<>\[]*:([^\s/"<>?]+(?:\?[^\s/"<>=]*)?)@"""
# Between two words of a command, be it one string or a list.
_GAP = r"""(?:\\*["'], ?\\*["']| +\\*["']?)"""
_WORD = r"""([^\s"'\\]+)"""
_LOGIN = r"""(?:[^\s:"']+:([^\s"'\\]+)|([^\s:"']{12,}):)"""  # a user's password, or a key in the user's place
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
    rf"{_START}Basic +([A-Za-z0-9+/]{{6,}}(?:==?|[0-9+][A-Za-z0-9+/]{{5,}}=*))",
    r"https?://([\w-]{12,}):@",
    r"[\w.-]:([^\s:@]+)@(?:tcp|unix)\(",  # Go's name for a database
    r"/v\d/([A-Za-z0-9]{32}|[0-9a-f]{24})\b",  # a key straight after an API's version, where no id stands
    # What an HTTP client says of a key that was read with its line's end, without the header's name.
    r"""(?i:header value):? b?\\*["']((?:[^"'\\\n]|\\+[a-z])*?[^\s"'\\])(?:\\+[nrt]| )*\\*["']""",
    # Options that hold a key, whatever the program.
    rf"""[\s"'](?:-u|--user){_GAP}[\w.@+-]+:([^\s"'\\]{{16,}})""",
    rf"\bsshpass{_GAP}-p{_GAP}?{_WORD}",
)
# The values of a statement or of a row, which come without their names. Each can run to the end of a line, so
# searched together with other shapes they would take quadratic time.
_ROWS = (
    r"\[parameters: (?:([^\n]*?)\](?:\n|\\+n)\(Background|([^\n]*)\])",
    r"Failing row contains \(([^\n]*?)\)\.(?:$|\s|\\|[\"')])",
)
# By program: the options after which it takes a password.
_OPTIONS = {
    "curl": rf"{_GAP}(?:-[a-zA-Z]*[uU]|--(?:proxy-)?user)(?:{_GAP}|=)?{_LOGIN}",
    "(?:mysql|mariadb)(?:dump|admin|import)?": rf"""{_GAP}-p(?:\\*["'])?([^\s"'\\,\]][^\s"'\\]*)""",
    rf"mongo(?:sh|dump|restore|import|export)?|(?:docker|podman|az|registry){_GAP}login": rf"{_GAP}-p{_GAP}{_WORD}",
    "(?:redis|valkey)-cli": rf"{_GAP}(?:-a|--pass){_GAP}{_WORD}",
    "sqlcmd|bcp|mosquitto_[ps]ub|ipmitool": rf"{_GAP}-P{_GAP}?{_WORD}",
    "ldap(?:search|add|modify|delete)": rf"{_GAP}-w{_GAP}{_WORD}",
    "sqlplus": rf"{_GAP}\w+/([^\s@]+)@",
}
_ANY_PROGRAM = rf"{_START}(?:{'|'.join(_OPTIONS)})\b"
_REST_OF_COMMAND = r"(?:\\\n|[^\n&]|&[^\n&])*"
# Places that may hold a credential or an ordinary word. What stands there is hidden only if it looks generated.
_KEY = r"([\w%+/~-][\w%+/=.~-]{10,}[\w=])"
_SECRET_WORD = "(?:api[ _-]?|access |secret |invalid )key|token|password|secret|credentials?"
_IF_OPAQUE = (
    rf"""(?i:{_SECRET_WORD})(?: is| was)? \\*["'`]?{_KEY}""",
    r"""[\s"']-p([A-Za-z0-9]{16,})(?:$|[\s"'\\])""",
    rf"(?i:[?&](?:key|app_?id|jwt|pass|pw|(?P<name>[\w-]+key)))={_KEY}",
    rf"""\b(?P<name>[Xx]-[\w-]+-[Kk]ey|[A-Z_]+_KEY)\\*["']?[:=] ?\\*["']?{_KEY}""",
)
# Names that stand apart from their value: in PostgreSQL's "Key (name)=(value)", and in pydantic's errors.
_NAMED_APART = (
    r"Key \((?P<name>\w+)\)=\(([^\n]*?)\) ",
    r"""(?P<name>\w+)(?:\n|\\+n)  [^\n\[]*\[type=\w+, input_value=\\*["']([^\n]*?)\\*["'], input_type""",
)
_PATH = re.compile(r"~?/[a-z]|[a-z_-]+/[a-z]")
_HARMLESS_KEY = re.compile(r"idempoten|sort|partition|primary|foreign|cache|object|public|routing|row|start|project")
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
    r"_?key(?:_base)?|(?:consumer|developer|admin|shared|webhook|write|deploy|integration|functions|hmac)_?key)s?$"
)
_HARMLESS_NAME = re.compile(r"(?:page|next|continuation|pagination|sync|cursor|idempotency|[be]os|pad|stop)_?tokens?$")
_EVERYDAY_NAME = re.compile(r"(?:token|auth|authorization|credentials?|cookies?|secrets?|pwd|.*tokens)")
NO_SECRET = re.compile(
    r"(?i)|null|none|nil|true|false|yes|no|on|off|undefined|required|missing|invalid|expired|empty|unset|enabled"
    r"|disabled|str|string|bearer|basic|\W{1,3}|[*x.]+|\[redacted\]|<[\w -]+>"
    r"|\$(?-i:[A-Z_]+)|\$\{\w+\}|\{\{? ?[\w.]+ ?\}\}?"
)


@cache
def _builtin(pattern: str) -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.log_errors = False
    return re2.compile(pattern.encode(), options)


def encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]", "_", name[-64:]).lower().strip("_")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def is_opaque(value: str) -> bool:
    """Whether it looks generated, unlike a word, a number or an identifier."""
    mixed = re.search(r"[0-9][A-Za-z]|[A-Za-z][0-9]|[a-z][A-Z]{2}", value)
    return " " not in value and len(value) >= (12 if mixed else 32)


def credentials_in(data: bytes) -> Iterator[Span]:
    shaped = (match for pattern in ("|".join(_SHAPES), _JWT, *_ROWS) for match in _builtin(pattern).finditer(data))
    for match in chain(shaped, _in_commands(data)):
        if not NO_SECRET.fullmatch(decode(match[match.lastindex])):
            yield match.span(match.lastindex)
    yield from _in_likely_places(data)
    position = 0
    while label := _builtin(_LABEL).search(data, position):
        spans = list(_labelled(data, label.start(1), label.end()))
        yield from spans
        position = spans[-1][1] if spans else label.end()


def _in_commands(data: bytes) -> Iterator[Any]:
    if not _builtin(_ANY_PROGRAM).search(data):
        return
    for program, option in _OPTIONS.items():
        for command in _builtin(rf"{_START}(?:{program})\b({_REST_OF_COMMAND})").finditer(data):
            yield from _builtin(option).finditer(data, *command.span(1))


def _in_likely_places(data: bytes) -> Iterator[Span]:
    for pattern in (*_IF_OPAQUE, *_NAMED_APART):
        for match in _builtin(pattern).finditer(data):
            last = match.re.groups
            name = snake_case(decode(match[1] or b"")) if last > 1 else ""
            value = decode(match[last])
            if pattern in _NAMED_APART:
                is_secret = is_secret_name(name)
            else:
                is_secret = is_opaque(value) and not _HARMLESS_KEY.search(name) and not _PATH.match(value)
            if is_secret and not NO_SECRET.fullmatch(value):
                yield match.span(last)


def _labelled(data: bytes, name_end: int, start: int) -> Iterator[Span]:
    """The secrets in the value at `start`, if the name before it says that it holds any."""
    before, joint = data[max(0, name_end - 64) : name_end].decode("latin-1"), data[name_end:start].decode()
    written = re.split(r"[^\w.-]|(?<=\\)[nrt]", before, flags=re.ASCII)[-1]
    lead = before.removesuffix(written)
    name = snake_case(f"{lead}key" if written.lower() == "key" and lead.endswith(" ") else written)  # "API key: "
    if not is_secret_name(name) or not _is_assignment(lead, written, joint):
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
        value = decode(data[slice(*span)])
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
    if NO_SECRET.fullmatch(value):
        return False
    if name.endswith("tokens"):
        return is_opaque(value)
    word = re.fullmatch(r"[A-Za-z][a-z]{,18}:?", value)
    if prose and _EVERYDAY_NAME.fullmatch(name):
        return not word and len(value) >= 6
    return not (prose and word and goes_on)


def _in_collection(data: bytes, start: int) -> Iterator[Span]:
    """The strings of a list, tuple or dict, up to its first closing bracket, that are neither keys nor plain words."""
    end = _builtin(r"(?:\[redacted\]|[^\]})])*").match(data, start, start + _MAX_COLLECTION_BYTES).end()
    for match in _builtin(r"""["']([^"'\\]*)\\*["'](\s*:)?""").finditer(data, start, end):
        plain = match[1] == MARK or re.fullmatch(rb"[A-Za-z][a-z_]{,15}(?: .*)?", match[1])
        if not match[2] and len(match[1]) >= 6 and not plain:
            yield match.span(1)
