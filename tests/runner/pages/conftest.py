import pytest

from runner.cli import main
from tests.runner.pages.browser import chromium, complaints


@pytest.fixture(scope="module")
def _chromium():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(_chromium):
    _chromium.get("about:blank")
    complaints(_chromium)
    return _chromium


@pytest.fixture
def report(capsys, monkeypatch):
    """Runs `decoder report` here, and returns its exit code, output and messages."""
    # The command's logging set-up would outlast the test.
    monkeypatch.setattr(main.console, "set_up", lambda verbose: None)

    def run(*arguments):
        handler, logger = main.console._LogHandler(), main.logging.getLogger("runner")
        logger.addHandler(handler)
        try:
            code = main.run(["report", *map(str, arguments)])
        finally:
            logger.removeHandler(handler)
        return code, *capsys.readouterr()

    return run
