"""The tensors that are read are those that `from_pretrained` reads."""

import json
import subprocess
import sys
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from heartbeat.errors import BadCheckpointError, UnfinishedCheckpointError, WrongCheckpointError
from predictor.checkpoints.follow import pick
from predictor.checkpoints.layouts.recognise import recognise
from predictor.checkpoints.layouts.tensors import are_untied, file_tensors, model_tensors, select
from tests import runs
from tests.predictor.checkpoints.folders import INDEX, save, weights, write, write_shards
from tests.runner.decode.scorers.test_trainers import there

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CONFIG = {
    **{"model_type": "llama", "vocab_size": 16, "hidden_size": 8, "intermediate_size": 8},
    **{"num_hidden_layers": 1, "num_attention_heads": 2},
}


def llama_weights(value):
    names = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    shapes = {f"model.layers.0.{name}.weight": (8, 8) for name in names}
    shapes |= {f"model.layers.0.{x}_layernorm.weight": (8,) for x in ("input", "post_attention")}
    shapes |= {TABLE: (16, 8), HEAD: (16, 8), "model.norm.weight": (8,)}
    return {name: np.full(shape, value, np.float32) for name, shape in shapes.items()}


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


NEW, STALE = llama_weights(1), llama_weights(9)
SINGLE, TIED = "model.safetensors", {"tie_word_embeddings": True}
NUMBERED = "model-{:05}-of-00012.safetensors"


class Form(NamedTuple):
    """A way to store a model whose weights are all 1, except perhaps those of its head."""

    files: dict
    config: dict | None = None
    shards: dict | None = None
    shard_name: str = "part_{}.safetensors"
    head: int = 1


FORMS = {
    "stale shards": Form({"model-00003-of-00003.safetensors": STALE}, None, NEW, NUMBERED),
    "other shard names": Form({}, shards=NEW),
    "a file before an index": Form({SINGLE: NEW}, None, STALE, NUMBERED),
    "a tensor in two shards": Form(
        {
            "a.safetensors": NEW,
            "b.safetensors": {HEAD: NEW[HEAD] * 2},
            INDEX: {
                "metadata": {},
                "weight_map": dict.fromkeys(NEW, "a.safetensors") | {HEAD: "b.safetensors"},
            },
        },
        head=2,
    ),
    "a named file": Form(
        {"ema.safetensors": NEW, SINGLE: STALE}, {"transformers_weights": "ema.safetensors"}
    ),
    "a named index": Form({SINGLE: STALE}, {"transformers_weights": INDEX}, NEW),
    "no prefix": Form(
        {SINGLE: {k.removeprefix("model."): v for k, v in without(NEW, HEAD).items()}}, TIED
    ),
    "a prefix too many": Form({SINGLE: {f"model.{k}": v for k, v in NEW.items()}}),
    "tied, as the table": Form({SINGLE: without(NEW, HEAD)}, TIED),
    "tied, as the head": Form({SINGLE: without(NEW, TABLE)}, TIED),
    "tied, as both": Form({SINGLE: NEW}, TIED),
    "tied in name only": Form({SINGLE: NEW | {HEAD: NEW[HEAD] * 2}}, TIED, head=2),
}


def write_form(folder, form):
    write(folder / "config.json", CONFIG | (form.config or {}))
    for name, content in form.files.items():
        write(folder / name, content)
    if form.shards:
        write_shards(folder, form.shards, form.shard_name)


def values_in(path):
    """The distinct values of the head, and those of all other weights."""
    folder = pick(path, layout=recognise(str(path))).path
    stored, tied = model_tensors(folder), {HEAD: TABLE}
    is_tied = json.loads((path / "config.json").read_text()).get("tie_word_embeddings")
    if not is_tied or are_untied(stored, tied, "model"):
        tied = {}
    found = select(stored, {name: each.shape for name, each in NEW.items()}, "model", tied)
    values = {name: set(tensor.read().flat) for name, tensor in found.items()}
    return [sorted(values.pop(HEAD)), sorted(set().union(*values.values()))]


@pytest.mark.parametrize("name", FORMS)
def test_each_stored_form_is_recognised_whole_and_read(tmp_path, name):
    write_form(tmp_path, FORMS[name])
    assert values_in(tmp_path) == [[FORMS[name].head], [1]]


@pytest.mark.trainers
def test_transformers_reads_the_same_from_each_form_and_from_its_own_saves(tmp_path):
    for name, form in FORMS.items():
        write_form(tmp_path / name, form)
    there("save_over", tmp_path / "tied, as the table", tmp_path)
    theirs = json.loads(there("print_values", *(folders := sorted(tmp_path.iterdir()))))
    assert len(theirs) == len(FORMS) + 3
    assert theirs == {folder.name: values_in(folder) for folder in folders}


@pytest.mark.parametrize(
    "name, content, kind, words",
    [
        ("adapter_config.json", {}, WrongCheckpointError, "holds an adapter"),
        ("adapter_model.safetensors", weights(), WrongCheckpointError, "holds an adapter"),
        (
            INDEX,
            {"weight_map": {"a": "lost.safetensors"}},
            UnfinishedCheckpointError,
            "lacks 'lost",
        ),
        (INDEX, {"weight_map": {"a": "../a.safetensors"}}, WrongCheckpointError, "folder itself"),
        (INDEX, [], UnfinishedCheckpointError, "has no weight_map"),
        ("config.json", {"transformers_weights": "w.pt"}, WrongCheckpointError, "neither"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, name, content, kind, words):
    write(save(tmp_path, weights(), sharded=True) / name, content)
    with pytest.raises(kind, match=words):
        model_tensors(str(tmp_path))


@pytest.mark.parametrize(
    "index",
    [..., 2, -1, np.s_[1:3], np.s_[3:1], np.s_[::-2], np.s_[:, 1:], np.s_[1, 2], np.s_[..., 0]],
    ids=str,
)
def test_a_slice_is_that_of_the_whole_tensor(tmp_path, index):
    whole = np.arange(20).reshape(5, 4).astype(ml_dtypes.bfloat16)
    write(path := tmp_path / "w.safetensors", {"scalar": np.array(7), "w": whole})
    stored = file_tensors(str(path))
    part = stored["w"].read(index)
    assert (part.dtype, part.shape) == (whole.dtype, whole[index].shape)
    assert (part.tolist(), stored["scalar"].read().tolist()) == (whole[index].tolist(), 7)


def test_a_file_that_is_cut_short_is_damage_before_and_after_it_is_opened(tmp_path):
    write(path := tmp_path / "w.safetensors", weights())
    stored = file_tensors(str(path))
    path.write_bytes(path.read_bytes()[:-1])
    for read in (stored["b"].read, lambda: file_tensors(str(path))):
        with pytest.raises(BadCheckpointError):
            read()


def test_a_local_run_is_found_pinned_and_read_without_a_framework(tmp_path):
    save(tmp_path / "hf" / "checkpoint-1", weights(), 1)
    write(tmp_path / "orbax" / "1" / "_CHECKPOINT_METADATA", {"commit_timestamp_nsecs": 1})
    program = f"""
import sys
from predictor.checkpoints import download, pin_store
from predictor.checkpoints.follow import pick
from predictor.checkpoints.layouts.recognise import recognise
from predictor.checkpoints.layouts.tensors import model_tensors
from predictor.checkpoints.pin import Pins
for run in ("{tmp_path}/orbax", "{tmp_path}/hf"):
    layout = recognise(run)
    pin = Pins(run + "-pins", layout).pin(pick(run, layout=layout))
    layout.identify(pin)
model_tensors(pin.path)["a"].read()
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=runs.ROOT)
    assert {"tensorflow", "jax"}.isdisjoint(modules.split())
