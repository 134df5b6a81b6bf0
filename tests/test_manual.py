"""The manual's examples run, its policies lint clean and pass their tests, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from policyloop.cli import main
from tests.support.manual import FENCE, PAGES, ROOT, blocks, first_policy, pages_with

# Pages may show a real client. Here it is a scripted one, and the page's first policy is `policy.toml`.
PRELUDE = """
import anthropic as _anthropic, httpx2 as _httpx2
from policyloop.testing import ScriptedModel as _Scripted
_real, _transport = _anthropic.Anthropic, _httpx2.MockTransport(_Scripted(lambda request: "Done.").handler)
_anthropic.Anthropic = lambda **given: _real(
    **{"api_key": "scripted", "http_client": _httpx2.Client(transport=_transport), **given}
)
"""


@pages_with("python")
def test_examples_run(page, tmp_path):
    (tmp_path / "policy.toml").write_text(first_policy(page), encoding="utf-8")
    (tmp_path / "page.py").write_text("\n".join([PRELUDE, *blocks(page, "python")]), encoding="utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pages_with("toml")
def test_policies_lint_clean(page, tmp_path):
    for number, text in enumerate(blocks(page, "toml")):
        (tmp_path / f"policy{number}.toml").write_text(text, encoding="utf-8")
    result = CliRunner().invoke(main, ["lint", "--strict", str(tmp_path)])
    assert result.exit_code == 0, result.output


@pages_with("toml test")
def test_policy_tests_pass(page, tmp_path):
    for number, text in enumerate(blocks(page, "toml test")):
        (tmp_path / f"policy{number}.toml").write_text(first_policy(page), encoding="utf-8")
        (tmp_path / f"policy{number}.test.toml").write_text(text, encoding="utf-8")
    result = CliRunner().invoke(main, ["test", str(tmp_path)])
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text(encoding="utf-8"))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                path,
                anchor,
            )


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []
