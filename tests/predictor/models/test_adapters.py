"""Adapters against peft's own answers, and how their base is found."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from heartbeat.errors import BadCheckpointError, BadInputError, WrongCheckpointError
from predictor.backends import XlaBackend
from predictor.checkpoints.layouts import BASE
from predictor.generation.model_runner import ModelRunner
from predictor.generation.requests import Request
from tests.language.adapters import answers, assert_as_in_peft, restored, saved, with_settings
from tests.language.support import edited, model_at, running
from tests.processes import PATIENCE

# These fit the slots that "dora" makes, or have the same config and are merged.
OF_ONE_RUN = "usual", "patterns", "rslora", "dora", "one_layer", "biases", "norms", "tokens"
OF_ONE_RUN += ("whole_layer",)
OTHERS = """embedding embeddings dora_embeddings scaled_embedding kept_tied saved_embedding
    saved_tied added added_and_saved added_to_the_input added_to_the_output added_and_adapted
    untied_tokens tokens_as_in_trl gpt2""".split()  # noqa: SIM905
DOWN = "1/mlp.down_proj.weight"
pytestmark = pytest.mark.usefixtures("few_programs")


@pytest.fixture(autouse=True)
def where_peft_ran(monkeypatch):
    monkeypatch.chdir(saved(""))


def ask_all_at_once(engine, names):
    """Checks each one's answer to the same prompt. The base is "bases/tied"."""
    generators = {n: restored(engine, BASE.path if "/" in n else saved(n)) for n in names}
    # The engine takes in no request while this is held.
    with engine.engine._changed:
        asked = [
            (name, *generators[name].submit([Request(answers(name)["ids"], 6, scored_from=1)]))
            for name in names
        ]
    for name, completion in asked:
        completion.ended.result(PATIENCE)
        assert_as_in_peft(name, [token.logprob for token in completion.prompt_tokens])
        assert completion.ids == answers(name)["greedy"], name
    return generators


@pytest.mark.parametrize("name", [*OF_ONE_RUN, *OTHERS])
def test_each_matrix_is_the_one_that_peft_computes_with(name):
    model = model_at(str(saved(name)))
    tensors, tied = model.locate(str(saved(name))), model.architecture.tied_tensors
    for key, right in safetensors.numpy.load_file(saved(f"{name}.safetensors")).items():
        np.testing.assert_allclose(
            tensors[tied.get(key, key)].read(), right, atol=1e-5, err_msg=key
        )


def test_adapters_and_their_base_share_weights_and_a_batch_but_no_prefix(monkeypatch):
    batches, forward = [], ModelRunner.forward

    def noting(*arguments):
        batches.append({row.stream.weights for row in arguments[3]})
        return forward(*arguments)

    monkeypatch.setattr(ModelRunner, "forward", noting)
    with running(saved("dora"), draft_tokens=0) as engine:
        plain = ask_all_at_once(engine, ["bases/tied", "usual", "rslora", "dora"])
        assert max(map(len, batches)) == 4
        assert len({id(each.weights.arrays) for each in plain.values()}) == 1
        # A lone adapter's prompt takes another branch of the programs.
        fresh = ask_all_at_once(engine, ["patterns"])["patterns"]
        request = Request(list(range(10, 90)), 1)
        reused = []
        for generator in (*plain.values(), fresh, fresh):
            (completion,) = generator.submit([request])
            completion.ended.result(PATIENCE)
            reused.append(bool(completion.reused))
        assert reused == [False] * 5 + [True]

        # With those above there are more adapters than slots.
        every = ask_all_at_once(engine, OF_ONE_RUN)
        matrices = {n: id(each.weights.arrays.stages[0][DOWN]) for n, each in every.items()}
        assert matrices.pop("whole_layer") not in matrices.values()
        assert len(set(matrices.values())) == 1


@pytest.mark.language
@pytest.mark.parametrize("name", OTHERS)
def test_every_other_setting_gives_the_answers_of_peft(name):
    with running(saved(name), streams=1, draft_tokens=0) as engine:
        assert engine.model.adapter_at(str(saved(name)))
        ask_all_at_once(engine, [name])


@pytest.mark.language
@pytest.mark.parametrize("chips", [1, 3, 4])
def test_adapters_take_turns_in_few_slots_on_chips_that_plan_ahead(monkeypatch, chips):
    monkeypatch.setattr("predictor.models.hugging_face.adapters._MOST_SLOTS", 2)
    assert XlaBackend.plans_ahead
    with running(saved("dora"), chips=chips, backend="xla", draft_tokens=0) as engine:
        ask_all_at_once(engine, ["bases/tied", *OF_ONE_RUN])


@pytest.mark.language
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_an_adapter_on_narrow_weights_is_near_to_pefts(dtype):
    right = answers("tokens")
    with running(saved("tokens"), streams=1, dtype=dtype, draft_tokens=0) as engine:
        errors = []
        for path in (saved("tokens"), BASE.path):
            (found,) = restored(engine, path).submit([Request(right["ids"], 0, scored_from=1)])
            found.ended.result(PATIENCE)
            logprobs = [token.logprob for token in found.prompt_tokens]
            errors.append(np.abs(np.subtract(logprobs, right["logprobs"])).mean())
    assert errors[0] < 0.05 < errors[1]


def test_an_adapter_that_holds_nan_is_rejected(tmp_path):
    path = with_settings("usual", tmp_path / "a")
    tensors = safetensors.numpy.load_file(file := f"{path}/adapter_model.safetensors")
    tensors[max(tensors)][0] = np.nan
    safetensors.numpy.save_file(tensors, file)
    with pytest.raises(BadCheckpointError, match="holds NaN"):
        model_at(path).adapter_at(path)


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
