"""Finds personal data in text. Each pattern's repeats are bounded, so a search is linear.

Most patterns begin with one character and only then look behind it, which lets `re` skip ahead quickly.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache

from policyloop.checks.credentials import Span

_LABEL_CHARS = 48
_JOINT = r"""["']?[ \t]{0,8}(?:is |[:=#>.]{0,2})[ \t]{0,8}\[?["']?"""  # between a name and its value
_GAP = "[ \u00a0\u202f\u2010-\u2013-]"
# A digit that is not within a word, a longer number or a fraction.
_FIRST_DIGIT = r"[0-9](?<![A-Za-z0-9][0-9])(?<![0-9]\.[0-9])"
_NUMBER_ENDS = r"(?![A-Za-z0-9]|\.0{0,20}[1-9])"

_LETTER = "A-Za-z\u00c0-\u024f\u0370-\u052f"  # scripts that put spaces between words
_DOMAIN = re.compile(rf"(?:@|%40)(?:[{_LETTER}0-9-]{{1,63}}+\.){{1,8}}(?:xn--[a-z0-9-]{{2,59}}|[{_LETTER}]{{2,24}})")
_MAILBOX_BACKWARDS = re.compile(rf"(?:[{_LETTER}0-9_.%+-]|(?<=\w)'(?=\w))++")
_NO_ADDRESS = re.compile(r"git@.*|.*@[0-9.]+x\.[a-z]+")  # a repository's remote, or an image's scale

_CARD = re.compile(
    rf"{_FIRST_DIGIT}[0-9]{{3}}(?:[0-9]{{9,15}}"
    rf"|({_GAP}|\.)(?:[0-9]{{6}}\1[0-9]{{4,5}}|[0-9]{{4}}\1[0-9]{{4}}\1[0-9]{{1,4}}(?:\1[0-9]{{3}})?)){_NUMBER_ENDS}"
)
_ISSUED = re.compile(
    r"4(?:\d{12}|\d{15}|\d{18})"  # Visa
    r"|(?:5[0-8]|2[2-7])\d{14}"  # Mastercard, Maestro, Mir
    r"|3[47]\d{13}"  # American Express
    r"|3[0689]\d{12}(?:\d\d)?"  # Diners Club
    r"|(?:35|6\d|8[12])\d{14}(?:\d{3})?"  # JCB, Discover, UnionPay, RuPay
)
_OTHER_NUMBER = re.compile(
    rf"""(?i)(?:(?:order|invoice|tracking)[ _-]?(?:id|no|number|#)|["'](?:order|invoice)){_JOINT}\Z|\b(?:ORD|INV)-\Z"""
)

_IBAN = re.compile(rf"[A-Za-z](?<![A-Za-z0-9].)[A-Za-z][0-9]{{2}}(?:{_GAP}?[A-Za-z0-9]){{11,30}}")

_SSN = re.compile(
    rf"{_FIRST_DIGIT}(?<![0-9]-.)[0-9]{{2}}({_GAP}?)[0-9]{{2}}\1[0-9]{{4}}(?!-[0-9]){_NUMBER_ENDS}",
)
_ISSUED_SSN = re.compile(r"(?!000|666|9\d\d[0-4])\d{3}(?!00)\d\d(?!0000)\d{4}")  # a taxpayer's ITIN counts too
_SSN_LABEL = re.compile(rf"(?i)(?:ssn|social[ _-]?security)(?:[ _-]?(?:no|number))?{_JOINT}\Z")

_PHONE_GAP = rf"(?:{_GAP}|[./()]){{0,3}}"
_INTERNATIONAL_PHONE = re.compile(rf"\+(?<![A-Za-z0-9+].)(?![0-9]{{4,15}}\.[0-9])[1-9](?:{_PHONE_GAP}[0-9]){{6,15}}")
_AMERICAN_PHONE = (
    rf"(?:1(?:{_GAP}|\.)?)?(?:\([2-9]\d\d\){_GAP}?\d{{3}}(?:{_GAP}|\.)|[2-9]\d\d({_GAP}|\.)\d{{3}}\1)\d{{4}}"
)
# Most other countries dial 0 first.
_OTHER_PHONE = (
    rf"(?:\(0[1-9]\d{{0,3}}\) ?|0[1-9]\d{{0,3}}(?:{_GAP}|[./]))(?!\d\d[./-]\d{{4}} )"
    rf"\d{{2,8}}(?:({_GAP}|\.)\d{{2,6}}(?:\2\d{{2,4}}){{0,2}})?"
)
_NATIONAL_PHONE = re.compile(
    rf"(?=[0-9(])(?<![A-Za-z0-9+])(?<![0-9][.-])(?:{_AMERICAN_PHONE}|{_OTHER_PHONE})(?![A-Za-z0-9]|[.-][0-9])"
)
_LABELLED_PHONE = re.compile(
    rf"(?i)(?=[ptmcfw])(?:phone|(?<![a-z])(?:tel|mobile|cell|fax|msisdn|whatsapp))s?(?:[ _-]?(?:no|numbers?))?{_JOINT}"
    rf"([+(]{{0,2}}[0-9](?:{_PHONE_GAP}[0-9]){{6,14}})(?![A-Za-z0-9])"
)
_WORD_ENDS = re.compile(r"[A-Za-z0-9](?![A-Za-z0-9])")


def emails(text: str) -> Iterator[Span]:
    for domain in _DOMAIN.finditer(text):
        before = text[max(0, domain.start() - 64) : domain.start()]
        mailbox = _MAILBOX_BACKWARDS.match(before[::-1])
        if mailbox:
            start = domain.start() - mailbox.end()
            if not _NO_ADDRESS.fullmatch(text, start, domain.end()):
                yield start, domain.end()


def cards(text: str) -> Iterator[Span]:
    from stdnum import luhn

    def is_card(start: int, end: int) -> bool:
        digits = _digits(text[start:end])
        return bool(_ISSUED.fullmatch(digits)) and luhn.is_valid(digits) and not _follows(_OTHER_NUMBER, text, start)

    return _checked(_CARD, text, is_card, shortest=13)


def ibans(text: str) -> Iterator[Span]:
    from stdnum import iban

    def is_iban(start: int, end: int) -> bool:
        length = _iban_length(text[start : start + 2].upper())
        number = re.sub(_GAP, "", text[start:end]) if length else ""
        return 0 < len(number) == length and iban.is_valid(number, check_country=False)

    return _checked(_IBAN, text, is_iban, shortest=15)


@cache
def _iban_length(country: str) -> int:
    """0 for a country that has no IBAN."""
    from stdnum import numdb

    layout = numdb.get("iban").info(country)[0][1].get("bban")
    return 4 + sum(map(int, re.findall("[0-9]+", layout))) if layout else 0


def ssns(text: str) -> Iterator[Span]:
    def is_ssn(start: int, end: int) -> bool:
        written = text[start:end]
        if _follows(_SSN_LABEL, text, start):
            return True
        return not written.isdigit() and bool(_ISSUED_SSN.fullmatch(_digits(written)))

    return _checked(_SSN, text, is_ssn, shortest=9)


def phones(text: str) -> Iterator[Span]:
    """A number with a country's code, one that is written as phone numbers are, or any that is called one."""
    import phonenumbers

    def is_international(start: int, end: int) -> bool:
        try:
            number = phonenumbers.parse("+" + _digits(text[start:end].replace("(0)", "")))
        except phonenumbers.NumberParseException:
            return False
        return phonenumbers.is_possible_number_with_reason(number) == phonenumbers.ValidationResult.IS_POSSIBLE

    def is_national(start: int, end: int) -> bool:
        return len(_digits(text[start:end])) in (10, 11)  # a date has fewer

    yield from _checked(_INTERNATIONAL_PHONE, text, is_international, shortest=8)
    yield from _checked(_NATIONAL_PHONE, text, is_national, shortest=11)
    yield from (match.span(1) for match in _LABELLED_PHONE.finditer(text))


def _checked(pattern: re.Pattern[str], text: str, holds: Callable[[int, int], bool], shortest: int) -> Iterator[Span]:
    """The matches that pass a check. A match may have taken in the words around it, so its parts are tried too."""
    position = 0
    while match := pattern.search(text, position):
        start, position = match.start(), match.start() + 1
        ends = [word.end() for word in _WORD_ENDS.finditer(text, start + shortest - 1, match.end() + 1)]
        for end in reversed(ends):
            if end <= match.end() and holds(start, end):
                yield start, end
                position = end
                break


def _follows(label: re.Pattern[str], text: str, start: int) -> bool:
    return bool(label.search(text, max(0, start - _LABEL_CHARS), start))


def _digits(text: str) -> str:
    return re.sub("[^0-9]", "", text)


FINDERS: dict[str, Callable[[str], Iterator[Span]]] = {
    "email": emails,
    "card": cards,
    "iban": ibans,
    "phone": phones,
    "ssn": ssns,
}
