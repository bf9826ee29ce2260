"""Metrics as sums over examples, so that the scorer and the bootstrap compute them one way.

A row has an `answer` and a `target`. Text may have `other_targets`. Where labels were made from
numbers, those are in `numbers` and `target_numbers`. A language model's row has the mean `loss`
of its `tokens`. A user's function leaves its value in a field of its own name.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from heartbeat.errors import BadInputError, excerpt
from runner import agreement, answers

Row = Mapping[str, Any]

BLEU_TOKENIZERS = ("13a", "intl", "zh", "char", "none")
"""Those of sacrebleu's that download nothing."""


@dataclasses.dataclass
class Measure:
    takes: str
    """One of "text", "numbers", "labels", which may be either, and "likelihoods".

    The rest say what else a row needs: "choices", "pairs", "samples", or the user's "function".
    """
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


def targets_of(row: Row) -> list[Any]:
    return [row["target"], *row.get("other_targets", ())]


def _is_exact(row: Row) -> tuple[float, float]:
    return row["answer"] in targets_of(row), 1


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


def _against_any(takes: str, compare: Callable[[str, str], float]) -> Measure:
    """The mean of how well each answer compares with the nearest of its targets."""

    def of_row(row: Row) -> tuple[float, float]:
        return max(compare(str(row["answer"]), str(each)) for each in targets_of(row)), 1

    return mean_of(takes, of_row)


def _is_same_number(answer: str, target: str) -> bool:
    return answers.as_number(answer) == answers.as_number(target)


def _has_right_calls(row: Row) -> tuple[float, float]:
    """Calls that a chat template does not write as JSON are compared as text."""
    ours, wanted = (answers.tool_calls(row[side]) for side in ("answer", "target"))
    if row.get("calls_a_tool") and not wanted:
        return row["answer"].split() == row["target"].split(), 1
    return ours == wanted, 1


def _margin(row: Row) -> float:
    return row["chosen_logprob"] - row["rejected_logprob"]


def _pass_at(k: int, row: Row) -> tuple[float, float]:
    if k > (drawn := len(row["samples"])):
        raise BadInputError(f"pass@{k} needs {k} samples or more, and there are {drawn}")
    return answers.pass_at(k, drawn, row["passed"]), 1


def _of_field(name: str) -> Measure:
    return mean_of("function", lambda row: (row[name], 1))


def _sacrebleu(tokenizer: str = "") -> Measure:
    """BLEU, or without a `tokenizer` chrF. Only private methods give each sentence's statistics."""
    import sacrebleu

    metric: Any = sacrebleu.BLEU(force=True, tokenize=tokenizer) if tokenizer else sacrebleu.CHRF()

    def of_rows(rows: Sequence[Row]) -> Any:
        targets = list(map(targets_of, rows))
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
    "f1": lambda _: Measure("labels", agreement.class_counts, agreement.f1),
    "matthews": lambda _: Measure("labels", agreement.class_counts, agreement.matthews),
    "pearson": lambda _: Measure("numbers", agreement.moments, agreement.correlation),
    "spearman": lambda _: Measure(
        "numbers", functools.partial(agreement.moments, of_ranks=True), agreement.correlation
    ),
    "bleu": _sacrebleu,
    "chrf": lambda _: _sacrebleu(),
    "wer": lambda _: mean_of("text", functools.partial(_edits, "words")),
    "cer": lambda _: mean_of("text", functools.partial(_edits, "characters")),
    "mae": lambda _: mean_of("numbers", functools.partial(_errors, 1)),
    "mse": lambda _: mean_of("numbers", functools.partial(_errors, 2)),
    "rmse": lambda _: dataclasses.replace(_MAKERS["mse"](""), value=lambda t: _ratio(t) ** 0.5),
    "loss": lambda _: mean_of("likelihoods", _weighted_loss),
    "perplexity": lambda _: dataclasses.replace(_MAKERS["loss"](""), value=_perplexity),
    "numeric_match": lambda _: _against_any("text", _is_same_number),
    "rouge1": lambda _: _against_any("text", functools.partial(answers.rouge, 1)),
    "rouge2": lambda _: _against_any("text", functools.partial(answers.rouge, 2)),
    "rougeL": lambda _: _against_any("text", functools.partial(answers.rouge, None)),
    "tool_call_accuracy": lambda _: mean_of("text", _has_right_calls),
    "accuracy_norm": lambda _: mean_of("choices", lambda r: (r["answer_norm"] == r["target"], 1)),
    "preference_accuracy": lambda _: mean_of("pairs", lambda row: (_margin(row) > 0, 1)),
    "preference_margin": lambda _: mean_of("pairs", lambda row: (_margin(row), 1)),
    "majority_accuracy": lambda _: mean_of("samples", lambda row: (row["majority_passed"], 1)),
}
NAMES = tuple(_MAKERS)
CHOICES = ", ".join([*NAMES, "pass@K", "MODULE:FUNCTION"])
PASS_AT = re.compile(r"pass@([1-9][0-9]{0,3})")
# An output has these already, so a user's function cannot leave its value there.
_FIELDS = frozenset(
    """answer answer_norm calls_a_tool choices chosen chosen_logprob logprobs loss majority_passed
    numbers other_targets passed reasoning rejected rejected_logprob response responses samples
    answer_id num_labels scores source_pair target_id
    source target target_numbers tokens weight""".split()  # noqa: SIM905
)


def is_function(asked: str) -> bool:
    return ":" in asked


def name_of(asked: str) -> str:
    """What an item of `--metrics` is called in the scores."""
    if is_function(asked):
        return asked.strip().rpartition(":")[2]
    word = asked.strip().lower()
    return next((name for name in NAMES if name.lower() == word), word)


def named(names: Sequence[str], bleu_tokenizer: str = "13a") -> dict[str, Measure]:
    if bleu_tokenizer not in BLEU_TOKENIZERS:
        raise BadInputError(f"--bleu_tokenizer is one of {', '.join(BLEU_TOKENIZERS)}")
    found = {}
    for asked in filter(str.strip, names):
        name = name_of(asked)
        if is_function(asked):
            if name in _FIELDS or sum(name_of(each) == name for each in names) > 1:
                raise BadInputError(f"the name '{name}' is taken; rename the function of {asked}")
            found[name] = _of_field(name)
        elif k := PASS_AT.fullmatch(name):
            found[name] = mean_of("samples", functools.partial(_pass_at, int(k[1])))
        elif name in _MAKERS:
            found[name] = _MAKERS[name](bleu_tokenizer)
        else:
            problem = f"there is no metric '{excerpt(name, 40)}'"
            raise BadInputError(f"--metrics takes some of {CHOICES}; {problem}")
    if not found:
        raise BadInputError(f"--metrics takes some of {CHOICES}; none is named")
    return found


def of_outputs(metric: str, row: Any, bleu_tokenizer: str = "13a") -> Measure | None:
    """What may have given a stored `metric`, to judge by its name and by one of the outputs."""
    if not isinstance(row, Mapping):
        return None
    if metric not in _FIELDS and isinstance(row.get(metric), int | float):
        return _of_field(metric)
    is_ours = metric in NAMES or PASS_AT.fullmatch(metric)
    return named([metric], bleu_tokenizer)[metric] if is_ours else None


def shares_of(metric: str, rows: Sequence[Any]) -> list[float] | None:
    """What each output adds to a stored `metric`. None unless that is a mean over them."""
    measure = of_outputs(metric, rows[0])
    if measure is None or measure.value is not _ratio:
        return None
    try:
        amounts, weights = measure.statistics(rows).T
    except (KeyError, TypeError, ValueError, AttributeError):
        # The outputs of a user's scorer may hold anything.
        return None
    return (amounts / weights.sum()).tolist() if weights.sum() else None
