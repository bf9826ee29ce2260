"""A Lingvo model is built as its run was trained, or refused."""

import shlex

import case_image
import numpy as np
import pytest
import tensorflow as tf
from lingvo import model_registry
from lingvo.core import cluster_factory, hyperparams

from heartbeat.errors import BadInputError
from predictor import Predictor
from predictor.checkpoints.find import locate
from predictor.models import ModelSpec, params_text
from predictor.models.graphs import exports, registered, trained_params
from tests.runner.decode import support
from tests.runner.decode.support import once, qualities, running

ACTIVATION = "task.extract.activation"


def trained_with(run, key, value):
    path = run / "train" / "trainer_params.txt"
    entries = params_text.entries(path.read_text())
    assert key in entries
    path.write_text(params_text.written(entries | {key: value}))
    return run


def built(run, name="", override=""):
    spec = registered.with_run_defaults(ModelSpec(name, params_override=override), locate(run))
    return registered.model_params(spec, "dev")


@model_registry.RegisterSingleTaskModel
class DropsOutInTraining(case_image.Digits):
    def Task(self):
        p = super().Task()
        p.extract.activation = "RELU" if cluster_factory.Current().job == "decoder" else "TANH"
        return p


VARIANT = f"{__name__}.DropsOutInTraining"


def test_a_decode_uses_the_runs_values_and_so_do_its_best_checkpoints(run, tmp_path, expected):
    once(run, override=f"{ACTIVATION}:TANH", output_dir=tmp_path / "told")
    trained_with(run, ACTIVATION, "'TANH'")
    once(run, output_dir=tmp_path / "out", keep_best=1, best_metric="accuracy")
    assert qualities(tmp_path / "out") == qualities(tmp_path / "told") != expected
    assert built(tmp_path / "out/decoder_dev/best").Get(ACTIVATION) == "TANH"


def test_an_export_uses_them_too(run):
    graph = exports.graph_of_run(
        locate(trained_with(run, ACTIVATION, "'TANH'")), ModelSpec(""), "cpu"
    )
    assert {node.op for node in graph.graph_def.node} & {"Tanh", "Relu"} == {"Tanh"}


def test_a_predictor_of_a_named_model_uses_them_too(run):
    image = {"normalized_image": np.random.default_rng(0).random((8, 8, 1))}

    def answer(override=""):
        spec = ModelSpec(support.DIGITS, params_override=override)
        return (
            Predictor(spec, checkpoint=str(run), device_type="cpu").Run("logits", **image).tolist()
        )

    plain, told = answer(), answer(f"{ACTIVATION}:TANH")
    trained_with(run, ACTIVATION, "'TANH'")
    assert answer() == told != plain


def test_the_users_override_and_the_models_own_choice_for_a_decoder_stay(run):
    trained_with(run, ACTIVATION, "'TANH'")
    assert built(run, override=f"{ACTIVATION}:SIGMOID").Get(ACTIVATION) == "SIGMOID"
    assert built(trained_with(run, "model", repr(VARIANT))).Get(ACTIVATION) == "RELU"


def test_another_model_is_refused_if_the_runs_own_is_not_there_to_compare(run):
    trained_with(trained_with(run, ACTIVATION, "'TANH'"), "model", "'gone.Model'")
    with pytest.raises(BadInputError, match=f"{ACTIVATION} was 'TANH' and is 'RELU'") as raised:
        built(run, support.DIGITS)
    flags = [
        each
        for each in shlex.split(str(raised.value).split("values pass")[1].replace("model's", ""))
        if "=" in each
    ]
    found = [built(run, support.DIGITS, each.partition("=")[2].rstrip(",")) for each in flags]
    assert [params.Get(ACTIVATION) for params in found] == ["TANH", "RELU"]


def test_a_run_cannot_name_code_and_a_class_may_move(run):
    own = built(run).task.extract.cls
    assert (
        built(trained_with(run, "task.extract.cls", f"type/old/{own.__name__}")).task.extract.cls
        is own
    )
    with pytest.raises(BadInputError, match=r"task\.extract\.cls was type/os/system") as raised:
        built(trained_with(run, "task.extract.cls", "type/os/system"))
    override = shlex.split(str(raised.value).rpartition(" with ")[2])[0].partition("=")[2]
    assert built(run, override=override).task.extract.cls is own


def test_a_run_whose_values_appear_after_the_model_was_built_is_refused(empty_run):
    with running(empty_run) as job:
        job.wait_for(lambda: not job.monitor.health.holds() and job.monitor.facts().get("engine"))
        support.write_checkpoint(trained_with(empty_run, ACTIVATION, "'TANH'") / "train", 1)
        with pytest.raises(BadInputError, match=f"other values of '{ACTIVATION}'"):
            job.outcome()
    assert qualities(empty_run) == {}


def params_with(key, value):
    params = inner = hyperparams.Params()
    *layers, name = key.split(".")
    for layer in layers:
        inner.Define(layer, hyperparams.Params(), "")
        inner = inner.Get(layer)
    inner.Define(name, value, "")
    return params


def differences(default, trained):
    return trained_params.differences(*(params_text.parse(p.ToText()) for p in (default, trained)))


@pytest.mark.parametrize(
    "key, default, trained",
    [
        ("task.gain", 1, -0.5),
        ("task.cap", None, 30.0),
        ("task.cap", 30.0, None),
        ("task.cap", 1.0, float("inf")),
        ("task.part", "a layer", None),
        ("task.on", True, False),
        ("task.text", "", 'it\'s "a"; \\b\nc'),
        ("task.sizes", [1], [(2, 3), "x"]),
        ("task.fprop_dtype", None, tf.bfloat16),
        ("train.ema_decay", 0.0, 0.99),
        ("input.tokenizer.append_eos", True, False),
    ],
)
def test_every_plain_value_is_restored_with_its_type(key, default, trained):
    params = params_with(key, params_with("gain", 1) if default == "a layer" else default)
    trained_params.apply(differences(params, params_with(key, trained)), params)
    assert (params.Get(key), type(params.Get(key))) == (trained, type(trained))


@pytest.mark.parametrize(
    "default, trained",
    [([tf.float32], [tf.int32]), (None, params_with("gain", 1))],
    ids=["a list of objects", "a layer that the code lacks"],
)
def test_what_text_cannot_restore_is_refused(default, trained):
    params = params_with("task.part", default)
    with pytest.raises(BadInputError, match=r"cannot restore it: task\.part was"):
        trained_params.apply(differences(params, params_with("task.part", trained)), params)


def test_a_changed_input_is_left_to_the_user_unless_it_only_concerns_training():
    def check(key, of_dev):
        values = differences(params_with(key, 1), params_with(key, 255))
        trained_params.require_input_decided(values, params_with(key, of_dev), "")

    check("input.batch_size", 1)
    check("input.scale", 2)
    with pytest.raises(
        BadInputError, match=r"override=input\.scale:255, .*override=input\.scale:1$"
    ):
        check("input.scale", 1)
