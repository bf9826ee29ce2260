"""F1, Matthews' coefficient and the correlations, against scikit-learn and SciPy."""

import numpy as np
import pytest
import scipy.stats
from sklearn import metrics

from runner import measures


def value(name, rows):
    measure = measures.named([name])[name]
    return measure.value(measure.statistics(rows).sum(0))


def rows_of(targets, answers):
    return [{"target": t, "answer": a} for t, a in zip(targets, answers, strict=True)]


@pytest.mark.parametrize(
    "labels, answered, average",
    [
        ([0, 1], [0, 1], "binary"),
        ([0, 1], [0], "binary"),
        ([0, 1, 2], [0, 1, 2], "macro"),
        (["no", "yes"], ["no", "yes", "maybe"], "macro"),
    ],
)
def test_labels_are_judged_as_scikit_learn_judges_them(labels, answered, average):
    random = np.random.default_rng(0)
    targets, answers = (random.choice(each, 50).tolist() for each in (labels, answered))
    rows = rows_of(targets, answers)
    assert value("f1", rows) == pytest.approx(metrics.f1_score(targets, answers, average=average))
    assert value("matthews", rows) == pytest.approx(metrics.matthews_corrcoef(targets, answers))


def test_several_labels_in_a_row_get_the_micro_f1():
    targets, answers = np.random.default_rng(0).integers(0, 2, (2, 30, 4)).tolist()
    right = metrics.f1_score(targets, answers, average="micro")
    assert value("f1", rows_of(targets, answers)) == pytest.approx(right)


def test_correlations_are_scipys_even_with_ties():
    targets, answers = np.random.default_rng(0).integers(0, 6, (2, 40)).tolist()
    rows = rows_of(targets, answers)
    assert value("pearson", rows) == pytest.approx(scipy.stats.pearsonr(targets, answers)[0])
    assert value("spearman", rows) == pytest.approx(scipy.stats.spearmanr(targets, answers)[0])
