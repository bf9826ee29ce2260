"""Reading an adapter, and finding its base."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from heartbeat.errors import BadInputError, WrongCheckpointError
from predictor.checkpoints.layouts import BASE
from tests.language.adapters import saved, with_settings
from tests.language.support import edited, model_at


@pytest.fixture(autouse=True)
def where_peft_ran(monkeypatch):
    monkeypatch.chdir(saved(""))


@pytest.mark.parametrize(
    "setting, value",
    [
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa"),
        ("lora_bias", True),
        ("layer_replication", [[0, 2]]),
        ("alora_invocation_tokens", [1]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("use_qalora", True),
        ("of_a_later_peft", 2),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, setting, value):
    with pytest.raises(BadInputError, match=f"{setting} is .*not implemented"):
        model_at(with_settings("usual", tmp_path / "a", **{setting: value}))


@pytest.mark.parametrize(
    "settings", [{"r": 5}, {"use_dora": True}, {"lora_alpha": "6"}, {"alpha_pattern": {"(": 1}}]
)
def test_a_config_that_does_not_fit_its_tensors_is_refused(tmp_path, settings):
    with pytest.raises(BadInputError, match="does not go with its tensors"):
        model_at(with_settings("usual", tmp_path / "a", **settings))


def test_a_base_that_is_elsewhere_or_quantised_asks_for_the_flag(tmp_path):
    full = saved("bases/tied")
    small = edited(full, tmp_path / "small", quantization_config={"load_in_4bit": True})
    for name, message in (("nobody/nothing", "neither a folder"), (str(small), "4 bits")):
        path = with_settings("usual", tmp_path / message, base_model_name_or_path=name)
        with pytest.raises(BadInputError, match=f"{message}.*--base_model"):
            model_at(path)
        assert model_at(path, base_model=str(full)).adapted_folder == str(full)


def test_a_base_is_found_in_the_hubs_cache_by_its_revision(tmp_path, monkeypatch):
    home = tmp_path / "hub" / "models--a--base"
    (home / "refs").mkdir(parents=True)
    for revision, commit in (("main", "1" * 40), ("old", "2" * 40)):
        (home / "refs" / revision).write_text(commit)
        shutil.copytree(saved("bases/tied"), home / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(home.parent))
    path = with_settings("usual", tmp_path / "a", base_model_name_or_path="a/base", revision="old")
    assert model_at(path).adapted_folder.endswith("2" * 40)


def test_an_adapter_is_never_put_on_other_weights_than_the_runs_base(tmp_path):
    def double(tensors):
        tensors["model.norm.weight"] *= 2

    base = shutil.copytree(saved("bases/tied"), tmp_path / "base")
    other = edited(base, tmp_path / "other", double)
    path = with_settings("usual", tmp_path / "a", base_model_name_or_path=str(base))
    model = model_at(path)
    # This one names a copy of the same base.
    assert dict(model.weights_at(str(saved("usual"))))
    with pytest.raises(WrongCheckpointError, match=r"is an adapter of .*other"):
        dict(
            model.weights_at(
                with_settings("usual", tmp_path / "b", base_model_name_or_path=str(other))
            )
        )
    shutil.copy(other / "model.safetensors", base)
    with pytest.raises(WrongCheckpointError, match="has changed since the job began"):
        dict(model.weights_at(path))


def test_an_adapter_beside_a_whole_model_goes_with_it(tmp_path):
    path = with_settings("dora", tmp_path / "a", base_model_name_or_path="nobody/nothing")
    shutil.copytree(saved("bases/tied"), path, dirs_exist_ok=True)
    apart = str(saved("dora"))
    np.testing.assert_equal(
        dict(model_at(path).weights_at(path)), dict(model_at(apart).weights_at(apart))
    )


def test_the_base_of_a_run_with_new_tokens_gives_them_the_mean_row():
    rows = safetensors.numpy.load_file(saved("bases/tied/model.safetensors"))[
        "model.embed_tokens.weight"
    ]
    found = dict(model_at(str(saved("added_and_saved"))).weights_at(BASE.path))
    for name in ("embed_tokens.weight", "lm_head.weight"):
        np.testing.assert_allclose(found[name], [*rows, *[rows.mean(0)] * 3], atol=1e-7)
