"""Metrics as sums over examples, so that the scorer and the bootstrap compute them one way.

A row has an `answer` and a `target`. Text may have `other_targets`. Where labels were made from
numbers, those are in `numbers` and `target_numbers`. A language model's row has the mean `loss`
of its `tokens`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from heartbeat.errors import BadInputError, excerpt

Row = Mapping[str, Any]

BLEU_TOKENIZERS = ("13a", "intl", "zh", "char", "none")
"""Those of sacrebleu's that download nothing."""


@dataclasses.dataclass
class Measure:
    takes: str
    """One of "text", "numbers", "labels", which may be either, and "likelihoods"."""
    of_rows: Callable[[Sequence[Row]], Any]
    value: Callable[[np.ndarray], float]
    """Of the statistics of some examples, summed."""
    sign: Callable[[], str] = lambda: ""

    def statistics(self, rows: Sequence[Row]) -> np.ndarray:
        """A row of numbers for each."""
        return np.array(self.of_rows(rows), float)

    @property
    def signature(self) -> str:
        """How sacrebleu was set up. It is known once there have been statistics."""
        return self.sign()


def _ratio(totals: np.ndarray) -> float:
    return float(totals[0] / totals[1]) if totals[1] else math.nan


def _perplexity(totals: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(_ratio(totals)))


def mean_of(takes: str, of_row: Callable[[Row], tuple[float, float]]) -> Measure:
    """`of_row` gives an amount and its weight."""
    return Measure(takes, lambda rows: list(map(of_row, rows)), _ratio)


def _targets(row: Row) -> list[Any]:
    return [row["target"], *row.get("other_targets", ())]


def _is_exact(row: Row) -> tuple[float, float]:
    return row["answer"] in _targets(row), 1


def _matches(row: Row) -> tuple[float, float]:
    if not isinstance(row["target"], list):
        return _is_exact(row)
    same = np.equal(row["answer"], row["target"])
    return same.sum(), same.size


def _weighted_loss(row: Row) -> tuple[float, float]:
    """A row counts by its tokens, unless the scorer has given it the trainer's own weight."""
    weight = row.get("weight", row["tokens"])
    return row["loss"] * weight, weight


def _errors(power: int, row: Row) -> tuple[float, float]:
    answer, target = row.get("numbers", row["answer"]), row.get("target_numbers", row["target"])
    errors = np.abs(np.array(answer, float) - np.array(target, float))
    return (errors**power).sum(), errors.size


def _edits(unit: str, row: Row) -> tuple[float, float]:
    import jiwer

    found = getattr(jiwer, f"process_{unit}")(row["target"], row["answer"])
    wrong = found.substitutions + found.deletions
    return wrong + found.insertions, wrong + found.hits


def _sacrebleu(tokenizer: str = "") -> Measure:
    """BLEU, or without a `tokenizer` chrF. Only private methods give each sentence's statistics."""
    import sacrebleu

    metric: Any = sacrebleu.BLEU(force=True, tokenize=tokenizer) if tokenizer else sacrebleu.CHRF()

    def of_rows(rows: Sequence[Row]) -> Any:
        targets = list(map(_targets, rows))
        sides = [
            [t[n] if n < len(t) else None for t in targets] for n in range(max(map(len, targets)))
        ]
        return metric._extract_corpus_statistics([row["answer"] for row in rows], sides)

    return Measure(
        "text",
        of_rows,
        lambda totals: metric._compute_score_from_stats(totals.astype(int).tolist()).score,
        lambda: str(metric.get_signature()),
    )


def lingvos_bleu() -> Measure:
    """It splits at spaces, and leaves out any order of n-gram that has no match."""

    def value(totals: np.ndarray) -> float:
        (length, wanted), matches, counts = totals[:2], totals[2:6], totals[6:]
        if not (found := matches > 0).any():
            return 0.0
        return math.exp(np.log(matches[found] / counts[found]).mean() + min(1 - wanted / length, 0))

    return Measure("text", _sacrebleu("none").of_rows, value)


_MAKERS: dict[str, Callable[[str], Measure]] = {
    "accuracy": lambda _: mean_of("labels", _matches),
    "exact_match": lambda _: mean_of("labels", _is_exact),
    "bleu": _sacrebleu,
    "chrf": lambda _: _sacrebleu(),
    "wer": lambda _: mean_of("text", functools.partial(_edits, "words")),
    "cer": lambda _: mean_of("text", functools.partial(_edits, "characters")),
    "mae": lambda _: mean_of("numbers", functools.partial(_errors, 1)),
    "mse": lambda _: mean_of("numbers", functools.partial(_errors, 2)),
    "rmse": lambda _: dataclasses.replace(_MAKERS["mse"](""), value=lambda t: _ratio(t) ** 0.5),
    "loss": lambda _: mean_of("likelihoods", _weighted_loss),
    "perplexity": lambda _: dataclasses.replace(_MAKERS["loss"](""), value=_perplexity),
}
NAMES = tuple(_MAKERS)


def named(names: Sequence[str], bleu_tokenizer: str = "13a") -> dict[str, Measure]:
    wanted = list(filter(None, (name.strip().lower() for name in names)))
    if unknown := [name for name in wanted or [""] if name not in _MAKERS]:
        problem = f"there is no metric '{excerpt(unknown[0], 40)}'" if wanted else "none is named"
        raise BadInputError(f"--metrics takes some of {', '.join(NAMES)}; {problem}")
    if bleu_tokenizer not in BLEU_TOKENIZERS:
        raise BadInputError(f"--bleu_tokenizer is one of {', '.join(BLEU_TOKENIZERS)}")
    return {name: _MAKERS[name](bleu_tokenizer) for name in wanted}
