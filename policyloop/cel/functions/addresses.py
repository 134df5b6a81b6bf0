"""`ip` and `cidr`, as Kubernetes has them."""

import re
from typing import TYPE_CHECKING, Annotated

from policyloop.cel.errors import CelError, brief, fault
from policyloop.cel.functions.registry import FUNCTIONS, costing, declare, succeeds
from policyloop.cel.limits import Frame, spend
from policyloop.cel.types import BOOL, INT, STRING, Struct, type_of

if TYPE_CHECKING:
    from ipaddress import IPv4Address, IPv6Address

_MAX_ADDRESS_CHARS = 45


class IP(Struct):
    text: Annotated[str, "The address in its canonical form."]

    def __init__(self, address: "IPv4Address | IPv6Address") -> None:
        self.address = address
        self.text = str(address)


class CIDR(Struct):
    text: Annotated[str, "The range in its canonical form."]

    def __init__(self, ip: IP, length: int) -> None:
        self.ip, self.length = ip, length
        self.text = f"{ip.text}/{length}"

    def first(self, ip: IP) -> int:
        """An address with the bits past this range's prefix cleared."""
        free = ip.address.max_prefixlen - self.length
        return int(ip.address) >> free << free


def _not_an_address(text: str) -> CelError:
    help = 'write it as "192.0.2.1" or "2001:db8::1", with no zone, leading zeros or mapped IPv4; test with `isIP`'
    return fault("bad-address", f"{brief(text)} is not an IP address", help)


def read_ip(frame: Frame, text: str) -> IP:
    from ipaddress import ip_address  # Slow to import, and few policies need it.

    spend(frame, 100)
    if len(text) > _MAX_ADDRESS_CHARS or "%" in text:
        raise _not_an_address(text)
    try:
        address = ip_address(text)
    except ValueError:
        raise _not_an_address(text) from None
    if getattr(address, "ipv4_mapped", None) is not None:  # It would reach an IPv4 host, and match no IPv4 range.
        raise _not_an_address(text)
    return IP(address)


def _read_cidr(frame: Frame, text: str) -> CIDR:
    if match := re.fullmatch("([^/]{1,45})/(0|[1-9][0-9]{0,2})", text):
        ip, length = read_ip(frame, match[1]), int(match[2])
        if length <= ip.address.max_prefixlen:
            return CIDR(ip, length)
    raise fault("bad-address", f"{brief(text)} is not a range of addresses", 'write it as "10.0.0.0/8"')


def _contains_ip(frame: Frame, block: CIDR, other: IP | str) -> bool:
    spend(frame, 10)
    ip = read_ip(frame, other) if isinstance(other, str) else other
    return ip.address.version == block.ip.address.version and block.first(ip) == block.first(block.ip)


def _contains_cidr(frame: Frame, block: CIDR, other: CIDR | str) -> bool:
    inner = _read_cidr(frame, other) if isinstance(other, str) else other
    return inner.length >= block.length and _contains_ip(frame, block, inner.ip)


def _masked(block: CIDR) -> CIDR:
    return CIDR(IP(type(block.ip.address)(block.first(block.ip))), block.length)


def _is_canonical(frame: Frame, text: str) -> bool:
    return read_ip(frame, text).text == text


def _is_link_local_multicast(ip: IP) -> bool:
    packed = ip.address.packed
    if ip.address.version == 4:
        return packed[:3] == bytes([224, 0, 0])
    return packed[0] == 0xFF and packed[1] & 0x0F == 2


def _is_global_unicast(ip: IP) -> bool:
    address = ip.address
    is_special = address.is_unspecified or address.is_loopback or address.is_multicast or address.is_link_local
    return not is_special and ip.text != "255.255.255.255"


_IP, _CIDR = type_of(IP), type_of(CIDR)
declare("ip", (STRING,), _IP, read_ip, metered=True, doc="Reads an IPv4 or IPv6 address.")
declare("isIP", (STRING,), BOOL, succeeds(read_ip), metered=True, doc="`ip` can read it.")
declare("ip.isCanonical", (STRING,), BOOL, _is_canonical, metered=True, doc="The address is in its canonical form.")
declare(".family", (_IP,), INT, lambda ip: ip.address.version, doc="4 or 6.")
for _name, _test, _doc in (
    (".isUnspecified", lambda ip: ip.address.is_unspecified, "It is `0.0.0.0` or `::`."),
    (".isLoopback", lambda ip: ip.address.is_loopback, "It is in `127.0.0.0/8`, or is `::1`."),
    (".isLinkLocalUnicast", lambda ip: ip.address.is_link_local, "It is in `169.254.0.0/16` or `fe80::/10`."),
    (".isLinkLocalMulticast", _is_link_local_multicast, "It is in `224.0.0.0/24`, or is IPv6 multicast of link scope."),
    (".isGlobalUnicast", _is_global_unicast, "It is none of those, multicast or broadcast. Private ranges count."),
):
    declare(_name, (_IP,), BOOL, costing(_test), metered=True, doc=_doc)

declare("cidr", (STRING,), _CIDR, _read_cidr, metered=True, doc='Reads a range of addresses, such as `"10.0.0.0/8"`.')
declare("isCIDR", (STRING,), BOOL, succeeds(_read_cidr), metered=True, doc="`cidr` can read it.")
for _other in (_IP, STRING):
    declare(".containsIP", (_CIDR, _other), BOOL, _contains_ip, metered=True, doc="The address is in the range.")
for _other in (_CIDR, STRING):
    declare(".containsCIDR", (_CIDR, _other), BOOL, _contains_cidr, metered=True, doc="The other range is in it.")
declare(".ip", (_CIDR,), _IP, lambda block: block.ip, doc="The address before the slash.")
declare(".prefixLength", (_CIDR,), INT, lambda block: block.length, doc="The number after the slash.")
declare(".masked", (_CIDR,), _CIDR, costing(_masked, 60), metered=True, doc="The range, from its first address.")
for _type in (_IP, _CIDR):
    declare("string", (_type,), STRING, lambda value: value.text)
FUNCTIONS["ip"].vet = FUNCTIONS[".containsIP"].vet = read_ip
FUNCTIONS["cidr"].vet = FUNCTIONS[".containsCIDR"].vet = _read_cidr
