import os
import tempfile
from pathlib import Path

import pytest

from tests.support.browser import chromium, new_page  # noqa: F401 - fixtures
from tests.support.runs import every_history_is_sent_again, run, surface  # noqa: F401 - fixtures

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public recordings that sits beside the checkout."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the public data folder ../shared/data is absent")
    return SHARED_DATA


@pytest.fixture(scope="session")
def no_secrets(tmp_path_factory):
    return tmp_path_factory.mktemp("secrets")


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def private_state_dir(tmp_path, monkeypatch, no_secrets, cache_dir):
    """No test touches the user's own store."""
    monkeypatch.setenv("POLICYLOOP_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("POLICYLOOP_CACHE_DIR", str(cache_dir))
    monkeypatch.setenv("POLICYLOOP_ENV_FILE", os.devnull)
    monkeypatch.setenv("POLICYLOOP_SECRETS_DIR", str(no_secrets))
    monkeypatch.delenv("POLICYLOOP_STORE", raising=False)
    monkeypatch.delenv("POLICYLOOP_BASELINE", raising=False)


@pytest.fixture
def runtime_dir(monkeypatch):
    """A short path for the sockets of the hook's resident processes. Removing it ends them."""
    with tempfile.TemporaryDirectory(prefix="hook", dir="/tmp") as folder:
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        yield Path(folder)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI has every server and data set, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"no test may be skipped in CI: {report.longrepr}"
    return report
