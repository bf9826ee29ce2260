"""How an encoder's rows are read and judged, with transformers' own logits for the model."""

import numpy as np
import pytest

from heartbeat.errors import BadInputError
from predictor.models import hugging_face
from runner.decode.scorers.encoder.labels import LabelledExamples
from runner.decode.scorers.encoder.similarity import SimilarityExamples
from runner.decode.scorers.example_files import FileRow
from tests.language.encoders import answers, encoder


def rows_of(*rows, is_cells=False):
    return [FileRow(f"line {n}", n, row, is_cells) for n, row in enumerate(rows, 1)]


def labelled(name, *labels, **options):
    head = hugging_face.architecture_at(str(encoder(name))).head
    rows = rows_of(*({"text": "a", "label": label} for label in labels), **options)
    return LabelledExamples(rows, "target", head)


def outputs(name, labels, **options):
    logits = np.array(answers(name)["pairs"]["logits"])
    found = {"logits": logits, "scores": logits, "tokens": np.ones(len(logits))}
    return labelled(name, *labels, **options).outputs(found, False)


@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", "xlm"])
def test_the_loss_of_each_kind_of_problem_is_transformers(name):
    right = answers(name)["pairs"]
    found = outputs(name, right["labels"])
    assert np.mean([each["loss"] for each in found]) == pytest.approx(right["loss"], abs=1e-5)
    assert outputs(name, map(str, right["labels"]), is_cells=True) == found


def test_several_labels_may_be_given_by_name():
    labels = answers("xlm")["pairs"]["labels"]
    names = [[f"LABEL_{n}" for n, is_on in enumerate(each) if is_on] for each in labels]
    assert outputs("xlm", names) == outputs("xlm", labels)


@pytest.mark.parametrize(
    "name, label, said",
    [
        ("bert", -1, "line 2: the label '-1' is neither an id from 0 to 2 nor one of 'entails'"),
        ("bert", "Neutral", "line 2: the label 'Neutral'"),
        ("bert", None, "line 2: the row has no label"),
        ("roberta", "high", "line 2: the target must be a number"),
    ],
)
def test_a_bad_label_is_named(name, label, said):
    with pytest.raises(BadInputError, match=said):
        labelled(name, 1, label)


def test_a_positive_must_be_nearer_than_the_negative_or_than_all_other_positives():
    vectors = {"east": [1, 0], "north": [0, 1], "ene": [3, 1], "nne": [1, 3], "west": [-1, 0]}

    def answered(*rows):
        given = (dict(zip(("anchor", "positive", "negative"), row, strict=False)) for row in rows)
        examples = SimilarityExamples(rows_of(*given), "target")
        found = np.array([vectors[text.decode()] for text in examples.feeds["text"]], float)
        return [each["answer"] for each in examples.outputs({"embedding": found}, True)]

    assert answered(("east", "nne", "west"), ("north", "ene", "nne")) == ["nne", "nne"]
    assert answered(("east", "nne"), ("north", "ene")) == ["ene", "nne"]
