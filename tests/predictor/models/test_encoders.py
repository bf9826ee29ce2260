"""Encoders give what transformers and sentence-transformers give."""

import json
import random
import shutil
import types

import numpy as np
import pytest
import tokenizers

from heartbeat.errors import BadCheckpointError, BadInputError
from predictor.backends import backend_for
from predictor.checkpoints.find import fingerprint_at
from predictor.checkpoints.layouts.model_folder import MODEL_FOLDER
from predictor.encoding.inputs import shares
from predictor.encoding.packing import pack, shapes_for
from predictor.engines.pjrt.runtime import runtimes
from predictor.models import hugging_face
from runner.preflight.modules import compiled_bytes
from tests.language.encoders import answers, as_feeds, encoder, loaded, padded
from tests.language.support import edited


def assert_close(found, right, tolerance=1e-4):
    np.testing.assert_allclose(found, right, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", "xlm"])
def test_a_classifier_gives_the_logits_of_transformers(name):
    run, right = loaded(encoder(name)), answers(name)
    for form in ("texts", "pairs"):
        found = run(**as_feeds(answers(form)))
        assert found["tokens"].tolist() == list(map(len, right[form]["ids"]))
        assert_close(found["logits"], right[form]["logits"])
    assert_close(run("ids", ids=padded(right["texts"]["ids"]))["logits"], right["texts"]["logits"])


def test_embeddings_are_pooled_and_prompted_as_sentence_transformers_does():
    texts, run = answers("texts"), loaded(encoder("sentences"))
    assert_close(run(text=texts)["embedding"], answers("sentences"))
    assert_close(
        run(text=texts, prompt_name=["query"] * len(texts))["embedding"], answers("queries")
    )
    assert_close(loaded(encoder("masked"))(text=texts)["embedding"], answers("masked"))
    with pytest.raises(BadInputError, match="no prompt 'title'; the model has 'document', 'query'"):
        run(text=["a"], prompt_name=["title"])


@pytest.mark.parametrize(
    "chips, settings, tolerance", [(3, {"backend": "xla"}, 1e-4), (1, {"dtype": "int8"}, 0.5)]
)
def test_other_devices_and_types_agree(chips, settings, tolerance):
    device = types.SimpleNamespace(runtimes=runtimes("cpu", chips, 1))
    found = loaded(encoder("bert"), device, **settings)(**as_feeds(answers("pairs")))
    assert_close(found["logits"], answers("bert")["pairs"]["logits"], tolerance)


def test_preflight_can_compile_every_program_without_weights():
    architecture = hugging_face.architecture_at(str(encoder("bert")))
    chips = runtimes("cpu", 3, 1)[0].devices
    hidden_states = 4 * 32 * 2048
    assert compiled_bytes(architecture, backend_for("tpu", "float32"), chips) > hidden_states


def test_the_first_berts_names_for_a_norm_are_read(tmp_path):
    def rename(tensors):
        for name in [each for each in tensors if "LayerNorm" in each]:
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[old] = tensors.pop(name)

    run = loaded(edited(encoder("masked"), tmp_path / "model", rename))
    assert_close(run(text=answers("texts"))["embedding"], answers("masked"))


def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for room in (5, 6):
        tokenizer.enable_truncation(room)
        for first, second in np.ndindex(9, 9):
            ids = tokenizer.encode("a " * first, "b " * second).ids
            assert shares(first, second, room) == (ids.count(0), ids.count(1))


@pytest.mark.parametrize("longest, least_filled", [(6, 0.4), (40, 0.9), (200, 0.9), (512, 0.9)])
def test_every_text_is_packed_once_and_little_is_padding(longest, least_filled):
    lengths, shapes = random.Random(0).choices(range(2, longest + 1), k=500), shapes_for(512, 512)
    batches = list(pack(lengths, shapes, 384))
    rows = [(batch.shape, row) for batch in batches for row in batch.rows]
    assert sorted(index for _, row in rows for index in row) == list(range(500))
    for shape, row in rows:
        assert sum(lengths[index] for index in row) <= shape.length
        assert len(row) <= shape.texts_in_a_row
    assert len(shapes) <= 7 and sum(lengths) > least_filled * sum(s.length for s, _ in rows)


@pytest.mark.parametrize(
    "config, named",
    [
        ({"architectures": ["BertForTokenClassification"]}, "it must classify or embed"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"id2label": {"1": "a"}}, "id2label"),
        ({"num_attention_heads": 5}, "must divide"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_a_field_that_is_not_implemented_is_named(tmp_path, config, named):
    with pytest.raises(BadInputError, match=named):
        hugging_face.architecture_at(str(edited(encoder("bert"), tmp_path / "model", **config)))


@pytest.mark.parametrize(
    "name, change, named",
    [
        ("1_Pooling/config.json", lambda c: c.update(pooling_mode="median"), "pooling_mode"),
        ("2_Dense/config.json", lambda c: c.update(activation_function="os.Tanh"), "activation"),
        ("modules.json", lambda c: c[3].update(type="sentence_transformers.LSTM"), "LSTM"),
        ("modules.json", lambda c: c[1].update(path="../other"), "the model's own folder"),
        ("sentence_bert_config.json", lambda c: c.update(query_length=8), "query_length"),
    ],
)
def test_a_module_is_part_of_the_checkpoint_and_is_never_ignored(tmp_path, name, change, named):
    folder = shutil.copytree(encoder("sentences"), tmp_path / "model")
    before = fingerprint_at(str(folder), MODEL_FOLDER)
    change(content := json.loads((folder / name).read_text()))
    (folder / name).write_text(json.dumps(content))
    assert fingerprint_at(str(folder), MODEL_FOLDER) != before
    with pytest.raises(BadCheckpointError, match=named):
        loaded(folder)
