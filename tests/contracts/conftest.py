import pytest

from tests.contracts.commands import COMMANDS, OF_LINGVO


@pytest.fixture(params=COMMANDS, ids=lambda kind: kind.__name__)
def command(request, tmp_path):
    return request.param(tmp_path)


@pytest.fixture(params=OF_LINGVO, ids=lambda kind: kind.__name__)
def lingvo_command(request, tmp_path):
    return request.param(tmp_path)
