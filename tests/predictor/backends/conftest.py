import pytest

from predictor.backends import cpu, tiles


@pytest.fixture(params=["avx2", "avx512f", "avx512f avx512_bf16"])
def features(request, monkeypatch):
    """Any processor can run the forms that are meant for another."""
    for module in (cpu, tiles):
        monkeypatch.setattr(module, "cpu_features", lambda: request.param)
    return request.param
