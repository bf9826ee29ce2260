import pytest


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """One entry for each call of the real compiler, with an empty cache."""
    from predictor.engines.pjrt import jax_private

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    calls, real = [], jax_private.compile_and_load
    monkeypatch.setattr(jax_private, "compile_and_load", lambda *a: calls.append(a) or real(*a))
    return calls
