"""T5, Flan-T5, BART and Marian give transformers' ids, answers, scores and losses."""

import contextlib
import json

import numpy as np
import pytest
import safetensors.numpy

from heartbeat.errors import BadCheckpointError, BadInputError, ModelError
from predictor.generation.requests import Request, Sampling
from predictor.seq2seq.answers import Seq2SeqRequest
from predictor.seq2seq.search import Step
from predictor.seq2seq.streams import Slot, assign
from tests.language.support import edited
from tests.predictor.seq2seq.support import completed, configured, loss_of, made, model_at, running
from tests.processes import PATIENCE

SEARCHES = "greedy", "beams", "early", "never", "short", "long", "forced", "banned", "unique"


@pytest.fixture(scope="module")
def generator_of():
    """A family's generator, with its weights and a folder's generation config."""
    with contextlib.ExitStack() as stack:
        generators = {}

        def restored(family, folder=None):
            if family not in generators:
                generators[family] = stack.enter_context(running(made()[0] / family))
            generators[family].restore(str(folder or made()[0] / family))
            return generators[family]

        yield restored


def sources(tokenizer):
    return [tokenizer.from_exact_text(source).ids for source, _ in made()[1]["rows"]]


@pytest.mark.parametrize("family", ["t5", "flan", "bart", "marian"])
def test_the_ids_and_the_loss_are_transformers(family, generator_of):
    generator, right = generator_of(family), made()[1][family]["losses"]
    tokenizer = generator.tokenizer
    targets = [tokenizer.target(target) for _, target in made()[1]["rows"]]
    assert list(map(list, sources(tokenizer))) == [each["ids"] for each in right]
    assert [list(each[1:]) for each in targets] == [each["labels"] for each in right]
    pairs = zip(sources(tokenizer), targets, strict=True)
    found = completed(generator, [Seq2SeqRequest(ids, 0, target=target) for ids, target in pairs])
    assert list(map(loss_of, found)) == pytest.approx([each["loss"] for each in right], abs=2e-4)


@pytest.mark.parametrize(
    ("family", "search"),
    [("flan", "greedy"), ("marian", "greedy"), *((f, s) for f in ("t5", "bart") for s in SEARCHES)],
)
def test_a_search_gives_transformers_answers(family, search, generator_of, tmp_path):
    root, answers = made()
    folder = configured(root / family, tmp_path / "model", **answers["searches"][search])
    generator, right = generator_of(family, folder), answers[family][search]
    found = [
        c.beams[0] for c in completed(generator, [*map(Request, sources(generator.tokenizer))])
    ]
    assert [list(each.ids) for each in found] == [each["ids"] for each in right]
    assert [each.text for each in found] == [each["text"] for each in right]
    if right[0]["score"] is not None:
        assert [e.score for e in found] == pytest.approx([e["score"] for e in right], rel=1e-3)


def test_a_forked_beam_copies_only_the_blocks_in_which_it_differs():
    shared = (7,) * 70
    slots = [Slot([0, 1, 2], (*shared, 1)), Slot([3, 4, 5], (*shared, 2)), Slot([6, 7, 8])]
    beams = [(*shared, 2, token) for token in (5, 6, 7)]
    assert assign(slots, Step(beams, [1, 1, 1])) == [(3, 6), (4, 7), (4, 1)]
    assert [each.blocks[0] for each in slots] == [3, 6, 0]


def test_a_cancelled_request_frees_its_place_and_a_stop_cuts_the_text(generator_of):
    generator, right = generator_of("bart"), made()[1]["bart"]["greedy"][0]
    ids = sources(generator.tokenizer)[0]
    for each in generator.submit([Request(ids, 500, min_tokens=500)] * 16):
        each.ended.cancel()
    stop = right["text"][2:4]
    (found,) = completed(generator, [Request(ids, 19, stop=[stop])])
    assert (found.text, found.ended.result()) == (right["text"].partition(stop)[0], "stop")


def test_weights_that_overflow_fail_only_their_own_requests(generator_of, tmp_path):
    def overflow(tensors):
        for name in ("v", "o"):
            tensors[f"encoder.block.0.layer.0.SelfAttention.{name}.weight"] *= 1e30

    good = generator_of("t5")
    with contextlib.closing(good.sibling()) as bad:
        bad.restore(str(edited(made()[0] / "t5", tmp_path / "model", overflow)))
        request = Request(sources(good.tokenizer)[1], 19)
        (failed,), (answered,) = bad.submit([request]), completed(good, [request])
        with pytest.raises(ModelError, match="not finite"):
            failed.ended.result(PATIENCE)
    assert answered.ids == made()[1]["t5"]["greedy"][1]["ids"]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request([5], sampling=Sampling(temperature=1)), "a temperature above 0"),
        (Request([5] * 513), "the prompt has 513 tokens"),
        (Request([5], 512), "the answer may have 512 tokens"),
        (Request([5000]), "outside the vocabulary"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_refused(request_, message, generator_of):
    with pytest.raises(BadInputError, match=message):
        generator_of("bart").submit([request_])


@pytest.mark.parametrize(
    "fields",
    [
        {"do_sample": True},
        {"repetition_penalty": 1.2},
        {"num_beam_groups": 2},
        {"encoder_no_repeat_ngram_size": 3},
        {"num_beams": "4"},
        {"bad_words_ids": [[5000]]},
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(fields, tmp_path):
    folder = configured(made()[0] / "t5", tmp_path / "model", **fields)
    with pytest.raises(BadInputError, match=f"in the generation config, {next(iter(fields))} "):
        model_at(folder).tokenizer_at(None)
    with pytest.raises(BadCheckpointError, match=next(iter(fields))):
        model_at(made()[0] / "t5").tokenizer_at(str(folder))


def test_a_bart_that_was_saved_without_its_bias_has_none(tmp_path):
    folder = edited(made()[0] / "bart", tmp_path / "model", lambda t: t.pop("final_logits_bias"))
    assert not dict(model_at(folder).weights_at(str(folder)))["final_logits_bias"].any()


def test_a_classifier_and_a_flag_for_speech_are_refused(tmp_path):
    classes = ["BartForSequenceClassification"]
    with pytest.raises(BadInputError, match=r"architectures is .*ConditionalGeneration"):
        model_at(edited(made()[0] / "bart", tmp_path / "model", architectures=classes))
    with pytest.raises(BadInputError, match="--language does not go with this model"):
        model_at(made()[0] / "t5", language="de")


def test_an_adapter_is_merged_and_has_the_tokenizer_and_the_search_of_its_base(tmp_path):
    base, name = made()[0] / "t5", "decoder.block.1.layer.1.EncDecAttention.q"
    down, up = np.full((2, 32), 0.5, np.float32), np.ones((24, 2), np.float32)
    factors = {f"base_model.model.{name}.lora_{n}.weight": x for n, x in (("A", down), ("B", up))}
    safetensors.numpy.save_file(factors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "SEQ_2_SEQ_LM", "r": 2, "lora_alpha": 4}
    config |= {"target_modules": [name], "base_model_name_or_path": str(base)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    model, own = model_at(tmp_path), "decoder.layers.1.cross_attention.q_proj.weight"
    stored = safetensors.numpy.load_file(base / "model.safetensors")[f"{name}.weight"]
    np.testing.assert_allclose(dict(model.weights_at(str(tmp_path)))[own], stored + 2, rtol=1e-6)
    tokenizers = model.tokenizer_at(str(tmp_path)), model_at(base).tokenizer_at(None)
    assert tokenizers[0].fingerprint == tokenizers[1].fingerprint

    factors["base_model.model.shared.weight"] = np.zeros((96, 32), np.float32)
    safetensors.numpy.save_file(factors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(BadCheckpointError, match=r"changes shared\.weight"):
        dict(model.weights_at(str(tmp_path)))
