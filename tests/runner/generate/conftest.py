import pytest

from tests import runs
from tests.runner.generate.support import MODEL, PROMPTS, text


@pytest.fixture(scope="package")
def reference():
    from tests.runner.generate.plain import PlainDecoder

    return PlainDecoder(MODEL, runs.checkpoints(runs.trained(MODEL))[-1], 20)


@pytest.fixture(scope="package")
def expected(reference):
    found = reference.decode(PROMPTS)
    return [f"{text(p)}\t{text(beams[0][0])}\n" for p, beams in zip(PROMPTS, found, strict=True)]
