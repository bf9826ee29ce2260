"""A model that mixes windowed and full layers frees the old blocks of the windowed ones."""

import pytest

from predictor.backends import BACKENDS
from predictor.generation.requests import Request
from predictor.layers.layer_groups import LayerGroups
from tests.language.support import made, running


def gemma3(layers):
    return [512 if (layer + 1) % 6 else None for layer in range(layers)]


@pytest.mark.parametrize(
    "windows, size, groups",
    [
        ([None] * 4, 4, (None,)),
        ([64, 128], 2, (128,)),
        ([None, 32768], 2, (None,)),
        ([4096, None] * 13, 13, (4096, None)),
        (gemma3(34), 5, (512, None, 512, 512, 512, 512, 512)),
    ],
)
def test_only_a_model_that_mixes_has_several_groups(windows, size, groups):
    found = LayerGroups.of(windows, 32768)
    assert (found.size, found.windows) == (size, groups)
    assert len(set(found.places)) == len(windows)


def test_a_context_is_longer_than_the_cache_could_hold_for_every_layer(monkeypatch, lazy_programs):
    monkeypatch.setattr(BACKENDS["xla"], "prompt_sizes", (32,))
    path, answers = made("decoders", "case_decoders")
    right, options = answers["gemma3_text"], {"streams": 1, "draft_tokens": 0, "backend": "xla"}
    # One layer's block takes 16 KiB, so 11 of them hold 320 tokens for both layers.
    with running(path / "gemma3_text", cache_mib=11 / 64, **options) as engine:
        (long,) = engine.complete(Request([*right["ids"], *right["greedy"]], 288, scored_from=1))
        so_far = [*long.request.prompt, *long.ids]
        again, afresh = (
            engine.complete(Request(so_far[:-6], 6, cache_salt=salt))[0] for salt in ("", "new")
        )
        (short,) = engine.complete(Request(right["ids"], 12))
        _, copied = (engine.complete(Request(right["ids"][:110], 1))[0] for _ in range(2))
    scored = [token.logprob for token in long.prompt_tokens]
    assert scored[:199] == pytest.approx(right["logprobs"], abs=2e-4)
    assert short.ids == right["greedy"] and len(so_far) == 500
    assert (again.reused, afresh.reused, copied.reused) == (448, 0, 104)
    assert copied.tokens[0].logprob == pytest.approx(right["best"][109][0], abs=2e-4)
    for each in (again, afresh):
        logprobs = [token.logprob for token in each.tokens]
        assert logprobs == pytest.approx([token.logprob for token in long.tokens[-6:]], abs=2e-4)
