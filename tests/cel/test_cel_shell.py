"""`shell`, held to the real bash."""

import shutil

import pytest

from policyloop import cel
from tests.cel.shell_scripts import COMMANDS, Bash, campaign
from tests.cel.test_cel_safety import python


def commands(text):
    return COMMANDS.evaluate({"text": text})


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
def test_every_stub_that_bash_runs_is_listed_with_its_arguments(tmp_path):
    bash = Bash(tmp_path)
    assert bash.calls("s0 'a b' \"$(s1)\"") == [["s1"], ["s0", "a b", "s39"]]
    outcomes, missed = campaign(bash, 600, seed=1)
    assert missed == []
    assert outcomes["whole", "read"] > 180 and outcomes["mutated", "read"] > 80


@pytest.mark.parametrize(
    ("text", "programs"),
    [
        ("", ""),
        ("# a\nx=1 y='b c'", ""),
        ("a && b || c; d & e | f |& g", "a b c d e f g"),
        ("a | b | c\nd 2>f", "a b c d"),
        ("""a "$(b `c`)" <(d) '$(e)' ${x:-$(f)} $((1 + $(g)))""", "c b d f g a"),
        ("if a; then b; elif c; then d; else e; fi; while f; do g; done", "a b c d e f g"),
        ("for x in $(a); do b; done; case $(c) in d | e) f ;; *) g ;; esac", "a b c f g"),
        ("f() { a; }; ! time f; [[ $(b) =~ ^(c| d)$ || e > g ]]; [ h ]", "a f b ["),
        ("a <<E; b\n  $(c) `d`\n E\ne\nE\nf", "a b c d f"),
        ("a -m \"$(cat <<'E'\nit's `b`) $(c)\nE\n)\"", "cat a"),
        ("""\\a; 'b'; "$DIR"/c; ~/bin/d; $'\\x65'; ./f\\ g""", "a b c d e f g"),
        ("a \\\n  b \\\n  | c", "a c"),
        ('sudo -u root -E X=1 env -i Y="$y" timeout -k5 10 nice -n 3 a', "sudo env timeout nice a"),
        ("bash -euo pipefail -c 'a; sh -c \"b\"' c", "bash a sh b"),
        ("bash <<'E'\na $x\nE", "bash a"),
        ('bash a.sh; sh < b.sh; . "$DIR/c.sh"; bash "$file"; bash --version', "bash sh . bash bash"),
        ("eval 'a;' b; trap c EXIT; trap - EXIT; watch -n1 'd | e'", "eval a b trap c trap watch d e"),
        ("ssh -i key host 'a && b'; su - ada -c c; ssh -T host", "ssh a b su c ssh"),
        ("xargs -0 -n 1 a; xargs; xargs -I % b %", "xargs a xargs echo xargs b"),
        ("""find . -exec a {} + -execdir sh -c 'b "$1"' _ {} \\;""", "find a sh b"),
        ("command -v a; command b; sudo -l c; env", "command command b sudo env"),
    ],
)
def test_programs(text, programs):
    assert " ".join(command["program"] for command in commands(text)) == programs


def test_the_fields_of_a_command():
    assert commands("""a | { CI=1 /bin/b -rf "x y" --c=d - 2>&1 $HOME/e -- -g <in; } >>log""")[1] == {
        "program": "b",
        "path": "/bin/b",
        "args": ["-rf", "x y", "--c=d", "-", "$HOME/e", "--", "-g"],
        "flags": ["-r", "-f", "--c"],
        "operands": ["x y", "-", "$HOME/e", "-g"],
        "dynamic": True,
        "env": ["CI=1"],
        "redirects": [
            {"operator": ">>", "target": "log", "writes": True},
            {"operator": ">&", "target": "1", "writes": False},
            {"operator": "<", "target": "in", "writes": False},
        ],
        "piped": True,
    }


def test_what_is_known_of_arguments_and_redirects():
    assert [each["dynamic"] for each in commands("a '*' {} \\$x; a *; a {b,c}; a >$x; xargs a")] == [
        *(False, True, True, True, False, True)
    ]
    for text in ("o='-r -f'; a $o", 'o=(-r -f); a "${o[@]}"', "for o in -r -f; do a $o; done"):
        assert commands(text)[0]["flags"] == ["-r", "-f"]
    for text in (">f", "[[ a ]] >f", "sh -c a >f", "a >&f", "a &>f"):
        assert commands(text)[-1]["redirects"][0] | {"operator": ""} == {"operator": "", "target": "f", "writes": True}
    assert commands("A=1 env B=2 c")[1]["env"] == ["A=1", "B=2"]


@pytest.mark.parametrize(
    "text",
    [
        *("a 'b", 'a "b', "a $(b", "a &&", "if a; then b", "a <<E\nb", "a )", "a\0"),
        *("$a", '"$a" b', "$(a) b", "$DIR/a", "a*", "{a,b}", "sudo $a", "timeout $t a", "env $v a", "xargs env"),
        *("a | sh", "a | sudo bash -s", 'sh -c "$(a)"', "bash <(a)", "sh < <(a)", "a | bash /dev/stdin", ". <(a)"),
        *('eval "$a"', "bash <<E\n$a\nE", "xargs -I{} sh -c 'a {}'", "find . -exec {} \\;", "a | ssh host"),
        *("env -S 'a b'", "sudo --new a b", "o=-exec; find . $o a \\;", "alias a=b", "coproc a", "hash -p a b"),
        *("x='a[$(b)]'; ((x))", ": ${x@P}", ": ${ a; }", "PS4='$(a)'; set -x", "a\\\nb", ">&-a"),
        *("env 'BASH_ENV=$(a)' bash b", "a\\", "x=$(a <<E\nE\nb; c)", ': "${x:-"`a \\"b\\"`"}"'),
    ],
)
def test_what_is_not_certain_is_an_error(text):
    with pytest.raises(cel.CelError) as caught:
        commands(text)
    assert caught.value.problems[0].name == "bad-shell"
    assert cel.compile("isShell(text)").evaluate({"text": text}) is False


@pytest.mark.parametrize(
    ("text", "name"),
    [
        *((opening * 500, "too-deep") for opening in ("$(", '"${a:-', "{ ", "if ", "f() (", "env ", "eval ", "$((")),
        ("a" * 1_000_001, "too-long"),
        ("a;" * 100_000, "too-long"),
        ("{ " + "a;" * 5000 + "}" + " >f" * 5000, "too-long"),
        ("x=a;" * 5000 + "a $x;" * 5000, "too-long"),
    ],
    ids=range(12),
)
def test_a_command_past_a_limit_is_an_error(text, name):
    with pytest.raises(cel.CelError) as caught:
        commands(text)
    assert caught.value.problems[0].name == name


def test_the_limits_leave_room_for_healthy_commands():
    assert len(commands("cat >f <<'E'\n" + "a line of a large file, $(a)\n" * 30_000 + "E")) == 1
    assert len(commands("a b\n" * 5000)) == 5000
    assert len(commands('a "$(' * 45 + "b" + ')"' * 45)) == 46


def test_a_parser_is_imported_only_by_a_policy_that_uses_it():
    script = """
import sys
from policyloop import cel
from policyloop.policy import load
parsers = lambda: [name for name in ("policyloop.cel.shell.words", "sqlglot") if name in sys.modules]
load("builtin:coding")
program, before = cel.compile("shell(text)"), set(sys.modules)
print(parsers())
program.evaluate({"text": "a"})
print({name.rpartition(".")[0] for name in set(sys.modules) - before})
"""
    assert python("-c", script) == "[]\n{'policyloop.cel.shell'}\n"
