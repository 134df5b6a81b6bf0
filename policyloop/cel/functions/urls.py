"""`url`, with Kubernetes' names. A URL whose host browsers and libraries would read differently is an error."""

import re
from operator import attrgetter
from typing import Annotated

from policyloop.cel.errors import CelError, brief, fault
from policyloop.cel.functions.addresses import read_ip
from policyloop.cel.functions.registry import FUNCTIONS, declare, succeeds
from policyloop.cel.limits import Frame, spend
from policyloop.cel.types import BOOL, STRING, Struct, list_of, map_of, type_of

MAX_URL_CHARS = 100_000

# `urlsplit` takes almost any text, so it cannot say whether a URL is certain. This is RFC 3986's shape, less its
# rare hosts. It is compiled on first use.
_URL = r"""(?xa)
    (?: (?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]*+) ://
        (?: [\w.~!$&'()*+,;=:%-]*+ @ )?
        (?: (?P<name>[\w-]++(?:\.[\w-]++)*+) \.? | \[ (?P<ipv6>[0-9a-fA-F]*+:[0-9a-fA-F:.]++) \] )?
        (?: : (?P<port>[0-9]{0,5}) )?
      | (?=/(?!/)) )
    (?P<path> / [^?\#\\\x00-\x1f\x7f]*+ )?
    (?: \? (?P<query>[^\#\x00-\x1f\x7f]*+) )?
    (?: \# [^\x00-\x1f\x7f]*+ )?
"""


class URL(Struct):
    text: Annotated[str, "The URL as it was written."]

    def __init__(self, match: re.Match[str]) -> None:
        parts = match.groupdict("")
        self.text = match[0]
        self.scheme = parts["scheme"].lower()
        self.hostname = (parts["name"] or parts["ipv6"]).lower()
        self.port = parts["port"] and str(int(parts["port"]))
        self.host = f"[{self.hostname}]" if parts["ipv6"] else self.hostname
        if self.port:
            self.host += f":{self.port}"
        self.path, self.query = parts["path"], parts["query"]


def _uncertain(text: str) -> CelError:
    help = 'write it as "https://example.com/page", with the host in ASCII; test with `isURL`'
    return fault("bad-url", f"{brief(text)} is not a URL that every client reads alike", help)


def _read(frame: Frame, text: str) -> URL:
    if len(text) > MAX_URL_CHARS:
        raise fault("bad-url", f"the URL is longer than {MAX_URL_CHARS:,} characters", "give a shorter one")
    spend(frame, 40 + len(text) // 8)
    match = re.fullmatch(_URL, text)
    if match is None:
        raise _uncertain(text)
    url = URL(match)
    if int(url.port or 0) > 65535 or (not url.hostname and url.scheme not in ("", "file")):
        raise _uncertain(text)
    # Clients read a host that ends in a number, such as `127.1` or `0x7f000001`, as an address.
    if match["ipv6"] or re.fullmatch("[0-9]+|0x[0-9a-f]*", url.hostname.rpartition(".")[2]):
        read_ip(frame, url.hostname)
    return url


def _escaped_path(frame: Frame, url: URL) -> str:
    from urllib.parse import quote, unquote  # Slow to import, and few policies need it.

    spend(frame, 40 + len(url.path))
    if ".." in re.split(r"[/\\;]", unquote(url.path)):
        raise fault("bad-url", f"{brief(url.path)} has a `..`, which only some clients resolve", "take it out")
    return quote(url.path, safe="/%!$&'()*+,;=:@[]", errors="surrogatepass")


def _query(frame: Frame, url: URL) -> dict[str, list[str]]:
    from urllib.parse import parse_qs

    spend(frame, 40 + 4 * len(url.query))
    return parse_qs(url.query, keep_blank_values=True)


_TYPE = type_of(URL)
declare("url", (STRING,), _TYPE, _read, metered=True, doc="Reads an absolute [URL](#urls), or an absolute path.")
declare("isURL", (STRING,), BOOL, succeeds(_read), metered=True, doc="`url` can read it.")
declare(".getScheme", (_TYPE,), STRING, attrgetter("scheme"), doc="The scheme, in lower case.")
declare(".getHostname", (_TYPE,), STRING, attrgetter("hostname"), doc="The host in lower case, with no last dot.")
declare(".getHost", (_TYPE,), STRING, attrgetter("host"), doc="The same with its port, and IPv6 in brackets.")
declare(".getPort", (_TYPE,), STRING, attrgetter("port"), doc='The port, or `""`.')
declare(".getEscapedPath", (_TYPE,), STRING, _escaped_path, metered=True, doc="The path, percent-encoded.")
declare(".getQuery", (_TYPE,), map_of(STRING, list_of(STRING)), _query, metered=True, doc="The query, decoded.")
declare("string", (_TYPE,), STRING, attrgetter("text"))
FUNCTIONS["url"].vet = _read
