"""Lists, sets, maths, addresses, URLs, paths and `trusted`."""

import re
from datetime import timedelta
from random import Random

import pytest
from cel_expr_python import cel as google
from cel_expr_python.ext import ext_lists, ext_math

from policyloop import cel
from tests.cel.test_cel_conformance import spell

DECLARED = {"x": cel.DYN, "ints": cel.list_of(cel.INT), "texts": cel.list_of(cel.STRING)}


def value(source, **bindings):
    """The result, or the name of the error."""
    try:
        return cel.compile(source, DECLARED).evaluate(bindings)
    except cel.CelError as error:
        return error.problems[0].name


@pytest.mark.parametrize(
    ("source", "x", "expected"),
    [
        ("x.sum()", [100, 12.5], 112.5),
        ("x.sum()", [1, 2], 3),
        ("x.sum()", [], 0),
        ("x.map(a, double(a)).sum() + 1.5", [], 1.5),
        ("x.map(a, duration(a)).sum() + duration('1s')", [], timedelta(seconds=1)),
        ("x.map(a, duration(a)).sum()", ["1m", "1s"], timedelta(seconds=61)),
        ("([1, 2.5] + x).sum()", [1], 4.5),
        ("x.sum()", [2**63 - 1, 1], "overflow"),
        ("x.sum()", [1, "2"], "type-mismatch"),
        ("x.sum()", [True], "type-mismatch"),
        ("x.sum()", [None], "type-mismatch"),
        ("[x.min(), x.max()]", [2, 0.5, 7], [0.5, 7]),
        ("[x.min(), x.max()]", ["b", "a"], ["a", "b"]),
        ("x.min()", [], "empty-list"),
        ("x.max()", [1, float("nan")], "type-mismatch"),
        ("x.max()", [1, "a"], "type-mismatch"),
        ("x.sort()", [[1], [0]], "type-mismatch"),
        ("[x.isSorted(), x.reverse().isSorted()]", [1, 1, 2.5], [True, False]),
        ("[x.indexOf(2), x.lastIndexOf(2), x.indexOf(1)]", [True, 2.0, 2], [1, 2, -1]),
        ("x.distinct()", [1, True, 1.0, {"a": [1]}, {"a": [1.0]}, None, None], [1, True, {"a": [1]}, None]),
        ("x.slice(1, 3)", [1, 2], "bad-index"),
        ("sets.contains(x, [1.0, 2u]) && sets.contains(x, []) && !sets.contains(x, [3])", [1, 2], True),
        ("sets.intersects(x, [1]) || sets.intersects(x, [])", [True, "1"], False),
        ("sets.intersects(x, [[2, 3.0]])", [[1], [2, 3]], True),
        ("[sets.equivalent(x, [2, 1, 1]), sets.equivalent(x, [1])]", [1, 2], [True, False]),
        ("math.least(x, 50)", 80, 50),
        ("math.least(x, 50)", 7.5, 7.5),
        ("math.least(x, 50)", "7", "type-mismatch"),
        ("math.greatest(x)", ["7"], "type-mismatch"),
        ("math.greatest(1, x, 3u, 2.0)", 9, 9),
        ("[math.round(x), math.ceil(x)]", 3, [3.0, 3.0]),
        ("math.round(x)", 0.49999999999999994, 0.0),
        ("size(lists.range(x))", 10**12, "value-too-large"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_lists_sets_and_maths(source, x, expected):
    assert repr(value(source, x=x)) == repr(expected)


def test_sets_of_many_items_take_linear_work():
    orders = [{"order": {"id": n}} for n in range(10_000)]
    assert value("size(x.distinct()) == 10000 && sets.contains(x, x.reverse())", x=orders) is True


def test_maths_and_lists_agree_with_the_cpp_runtime():
    holes = {
        "INT": ["0", "1", "-1", "3", "-20", "64", "9223372036854775807", "-9223372036854775808"],
        "UINT": ["0u", "5u", "18446744073709551615u"],
        "DOUBLE": ["0.0", "0.5", "-0.5", "2.5", "-1.2", "1e300", "(1.0 / 0.0)"],
        "INDEX": ["-1", "0", "1", "2", "4"],
        "LIST": ["[]", "[3, 1, 2, 1]", "['b', 'a', 'b']", "[2.5, -1.0]", "[true, false]"],
        "NESTED": ["[[1], [2, [3, [4]]], 5]", "[[], [[]]]", "[1, 1u, 1.0, [1], [1.0]]"],
    }
    numbers = ("INT", "UINT", "DOUBLE")
    forms = [f"math.{name}({kind})" for name in ("abs", "sign", "sqrt", "least") for kind in numbers]
    forms += [f"math.{name}(DOUBLE)" for name in ("ceil", "floor", "round", "trunc", "isInf", "isNaN", "isFinite")]
    forms += [f"math.{name}({a}, {b})" for name in ("least", "greatest") for a in numbers for b in numbers]
    for kind in ("INT", "UINT"):
        forms += [f"math.bit{name}({kind}, {kind})" for name in ("And", "Or", "Xor")]
        forms += [f"math.bitNot({kind})", f"math.bitShiftLeft({kind}, INT)", f"math.bitShiftRight({kind}, INT)"]
    forms += ["math.greatest(INT, DOUBLE, UINT)", "math.least([DOUBLE, INT])", "LIST.slice(INDEX, INDEX)"]
    forms += ["LIST.sort()", "LIST.reverse()", "LIST.distinct()", "NESTED.distinct()", "NESTED.flatten()"]
    forms += ["NESTED.flatten(INDEX)", "lists.range(4)"]
    environment, random = google.NewEnv(extensions=[ext_math.ExtMath(), ext_lists.ExtLists()]), Random(1)
    for form in forms * 12:
        source = re.sub("[A-Z]{3,}", lambda hole: random.choice(holes[hole[0]]), form)
        theirs = environment.compile(source, disable_check=True).eval()
        try:
            ours = spell(cel.compile(source).evaluate())
        except cel.CelError:
            ours = "error"
        assert ours == ("error" if theirs.type() == google.Type.ERROR else spell(theirs.plain_value())), source


@pytest.mark.parametrize(
    "source",
    [
        "ip('10.1.2.3').family() == 4 && ip('::1').family() == 6",
        "ip('2001:DB8:0::1') == ip('2001:db8::1') && string(ip('2001:DB8:0::1')) == '2001:db8::1'",
        "ip.isCanonical('2001:db8::1') && !ip.isCanonical('2001:DB8::1')",
        "ip('127.9.9.9').isLoopback() && ip('::').isUnspecified() && !ip('::1').isUnspecified()",
        "ip('169.254.1.1').isLinkLocalUnicast() && ip('fe80::1').isLinkLocalUnicast()",
        "ip('224.0.0.9').isLinkLocalMulticast() && ip('ff02::1').isLinkLocalMulticast()",
        "!ip('224.0.1.1').isLinkLocalMulticast() && !ip('ff05::1').isLinkLocalMulticast()",
        "['192.168.0.1', '2001:db8::1'].all(a, ip(a).isGlobalUnicast())",
        "!['255.255.255.255', '127.0.0.1', 'ff00::1', 'fe80::1', '0.0.0.0'].exists(a, ip(a).isGlobalUnicast())",
        "!['::ffff:10.0.0.1', '::ffff:a00:1', 'fe80::1%eth0', '010.0.0.1', '10.1', '', ' 10.0.0.1'].exists(a, isIP(a))",
        "cidr('10.0.0.0/8').containsIP('10.255.0.1') && !cidr('10.0.0.0/8').containsIP(ip('11.0.0.0'))",
        "!cidr('0.0.0.0/0').containsIP('::1') && !cidr('::/0').containsIP('10.0.0.1')",
        "cidr('10.0.0.0/8').containsCIDR('10.1.0.0/16') && !cidr('10.0.0.0/16').containsCIDR(cidr('10.0.0.0/8'))",
        "cidr('10.1.2.3/8').masked() == cidr('10.0.0.0/8') && cidr('10.1.2.3/8').ip() == ip('10.1.2.3')",
        "cidr('::1/128').prefixLength() == 128 && string(cidr('::1/64').masked()) == '::/64'",
        "!['10.0.0.0', '10.0.0.0/33', '10.0.0.0/08', '10.0.0.0/255.0.0.0', '/8'].exists(a, isCIDR(a))",
    ],
)
def test_addresses(source):
    assert value(source) is True


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("https://example.com", ["https", "example.com", "example.com", "", ""]),
        (
            "HTTPS://Example.COM.:0443/a b/é%2F?q#f",
            ["https", "example.com", "example.com:443", "443", "/a%20b/%C3%A9%2F"],
        ),
        ("http://[::1]:80/", ["http", "::1", "[::1]:80", "80", "/"]),
        ("https://a.example:pw@b.example/", ["https", "b.example", "b.example", "", "/"]),
        ("https://a.example#@b.example/", ["https", "a.example", "a.example", "", ""]),
        ("https://a.example?@b.example\\", ["https", "a.example", "a.example", "", ""]),
        ("http://192.0.2.1/@a.example", ["http", "192.0.2.1", "192.0.2.1", "", "/@a.example"]),
        ("file:///etc/hosts", ["file", "", "", "", "/etc/hosts"]),
        ("/a/b", ["", "", "", "", "/a/b"]),
    ],
)
def test_the_parts_of_a_url(text, parts):
    getters = ("getScheme", "getHostname", "getHost", "getPort", "getEscapedPath")
    assert [value(f"url(x).{getter}()", x=text) for getter in getters] == parts


@pytest.mark.parametrize(
    "text",
    [
        *("http://a.example\\@b.example/", "http://a@b@c.example/", "http://a.exa\tmple/", " http://a.example/"),
        *("http://a%2eexample/", "http://\u0430.example/", "http://a\u3002example/", "http://a.example:99999/"),
        *(
            "http://3221225985/",
            "http://0xc0.0.2.1/",
            "http://192.513/",
            "http://192.0.2.01/",
            "http://[::ffff:1.2.3.4]/",
        ),
        *("a.example/page", "a.example:80/page", "//a.example/", "/\\a.example", "http:a.example", "http:///a.example"),
        *("", "../page", "http://a.example/\n", "http://a.example/" + "a" * 100_000),
    ],
    ids=lambda text: ascii(text[:40]),
)
def test_a_url_that_clients_read_differently_is_an_error(text):
    assert value("url(x).getHostname()", x=text) in ("bad-url", "bad-address")
    assert value("isURL(x)", x=text) is False


def test_a_query_is_decoded_and_a_path_that_climbs_is_an_error():
    assert value("url(x).getQuery()", x="/?a=1&a=b+c%21&d") == {"a": ["1", "b c!"], "d": [""]}
    for text in ("/public/../admin", "/public/%2E%2e/admin", "/public/..;/admin", "/public/..%2fadmin"):
        assert value("url(x).getEscapedPath()", x=text) == "bad-url"


@pytest.mark.parametrize(
    ("path", "folder", "cwd", "expected"),
    [
        ("/srv/app/a.txt", "/srv/app", None, True),
        ("//srv/./app", "/srv/app/", None, True),
        ("/srv/app2/a.txt", "/srv/app", None, False),
        ("/srv/app/../secret", "/srv/app", None, False),
        ("/../../srv/app/a", "/srv/app", None, True),
        ("/srv/App/a", "/srv/app", None, False),
        ("/etc", "/", None, True),
        ("src/$id.tsx", "./src", None, True),
        ("src/../docs/a", "src", None, False),
        ("../shared/a", "../shared", None, True),
        ("a.txt", "/srv/app", None, "unknown-folder"),
        ("/srv/app/a.txt", ".", None, "unknown-folder"),
        ("src/../../app/src/a", "src", None, "unknown-folder"),
        ("src/../../app/src/a", "src", "/srv/app", True),
        ("a.txt", "/srv/app", "/srv/app/", True),
        ("../a.txt", ".", "/srv/app", False),
        ("/srv/app/a.txt", ".", "/srv/app", True),
        ("etc/a", "/etc", "/", True),
        ("~/.ssh/id", "~/.ssh", None, True),
        ("~/.ssh/id", ".", "/srv/app", "unknown-folder"),
        ("~/../a", ".", None, "unknown-folder"),
        ("~/../a", "~", None, "unknown-folder"),
        ("./~/a", ".", "/srv/app", True),
        ("~root/a", ".", "/srv/app", "bad-path"),
        ("$HOME/a", ".", "/srv/app", "bad-path"),
        ("file:///etc/hosts", ".", "/srv/app", "bad-path"),
        (" /etc/hosts", ".", "/srv/app", "bad-path"),
        ("a\0/../b", ".", "/srv/app", "bad-path"),
        ("a\\..\\..\\b", ".", "/srv/app", "bad-path"),
        ("src\\a.py", "c:/App/SRC", "C:\\app", True),
        ("..\\a.py", ".", "C:\\app", False),
        (".. \\a.py", ".", "C:\\app", "bad-path"),
        ("D:\\app\\a.py", ".", "C:\\app", False),
        ("\\Windows\\a", ".", "C:\\app", "bad-path"),
        ("/app/a.py", ".", "C:\\app", "unknown-folder"),
    ],
)
def test_within(path, folder, cwd, expected):
    assert value("path(x[0]).within(x[1])", x=[path, folder], **{cel.CWD: cwd}) == expected


def test_a_path_is_judged_anew_in_each_run():
    program = cel.compile("path('~/app/a').within('.')")
    assert (program.is_constant, program.given) == (False, {cel.CWD, cel.HOME})
    answers = [program.evaluate({cel.CWD: cwd, cel.HOME: "/home/ada"}) for cwd in ("/home/ada/app", "/srv")]
    assert answers == [True, False]
    assert value("[path(x).name, string(path(x))]", x="a//b/../.env") == [".env", "a/.env"]


def test_trusted_asks_the_run_about_each_item():
    known = {cel.TRUSTED: lambda item: item in ("ada@example.com", 7)}
    assert value("trusted('ada@example.com') && trusted(7u) && !trusted(7.5)", **known) is True
    assert [value("trusted(x)", x=x, **known) for x in (["ada@example.com", 7], [7, "bob"], [])] == [True, False, True]
    assert {value("trusted(x)", x=x, **known) for x in (None, True, {}, [[7]], ["bob", None])} == {"type-mismatch"}
    assert value("trusted('ada@example.com')") == "no-run"
    assert cel.compile("trusted('a')").given == {cel.TRUSTED}


@pytest.mark.parametrize(
    ("source", "name", "help"),
    [
        ("texts.sum() > 1", "type-mismatch", "list(int).sum()"),
        ("ints.sum() + 1.5 > 1", "type-mismatch", "double"),
        ("sum(ints) > 1", "unknown-function", "list.sum()"),
        ("math.lest(1, x) > 1", "unknown-function", "math.least"),
        ("math.least(x, '5') > 1", "type-mismatch", "math.least(int, int)"),
        ("sets.contains(ints, texts)", "type-mismatch", "list"),
        ("trusted(true)", "type-mismatch", "trusted(string)"),
        ("path(x).getHostname() == 'a'", "type-mismatch", "URL.getHostname()"),
        ("x.size() > 0 && 'a'.within('b')", "type-mismatch", "Path.within(string)"),
        ("ip(x) == '10.0.0.1'", "type-mismatch", "never"),
        ("cidr('10.0.0.0/33').containsIP(x)", "bad-address", "10.0.0.0/8"),
        ("path(x).within('$HOME/app')", "bad-path", "in full"),
    ],
)
def test_a_mistake_shows_before_any_run(source, name, help):
    with pytest.raises(cel.CelError) as caught:
        cel.compile(source, DECLARED, expect=cel.BOOL)
    (problem,) = caught.value.problems
    assert problem.name == name and help in problem.help
