"""Which examples changed between two checkpoints, and for better or for worse."""

import collections
import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from heartbeat.errors import BadInputError, excerpt, listed
from predictor import files
from predictor.checkpoints import categories
from predictor.checkpoints.scores import Score, read_outputs
from runner.report.curves import Entry, Report
from runner.report.differences import Difference, PairedOutputs, Statistics, differences
from runner.report.fields import Field, Numbers, edit_distance, fields_of, tokens
from runner.report.slices import Slice, slices_of

KINDS = {
    "worse": "worse",
    "better": "better",
    "changed": "changed",
    "only_before": "gone",
    "only_after": "new",
    "minor": "minor",
}
"""The kinds of change in the order shown, and what people are told."""

_REFERENCE_NAMES = frozenset(
    "expected gold label labels ref reference target targets tgt transcript truth".split()  # noqa: SIM905
)
_TOP_HYPOTHESIS = "hyp0"
_ANSWER = "answer"
_ALSO_SHOWN = ("source", "response")
_PLACES = {kind: place for place, kind in enumerate(KINDS)}
# Rounding in the sums.
_NO_EFFECT = 1e-12
_SAMPLE = 2000
_STEP = re.compile(r"(?:ckpt-|checkpoint-|step[ -])?(\d{1,19}|\d{1,3}(?:,\d{3}){1,5})(\.old\d+)?")

Fields = Mapping[str, Field]


@dataclasses.dataclass(frozen=True, slots=True)
class Change:
    key: str
    kind: str
    before: Fields
    after: Fields
    """Either is empty if that checkpoint lacks the example."""
    errors: tuple[int, int] | None
    """Edits from the reference, before and after."""
    index: int = 0
    """Its place among all the examples."""
    values: tuple[float, float] | None = None
    """The comparison's metric of this example alone, before and after, where that has moved."""

    def rows(self) -> Iterator[tuple[str, Field | None, Field | None]]:
        """Each field's name, with its value before and after."""
        for name in {**self.before, **self.after}:
            yield name, self.before.get(name), self.after.get(name)


@dataclasses.dataclass(frozen=True)
class Comparison:
    dataset: str
    before: int
    after: int
    examples: int
    changes: Sequence[Change]
    """In the order of KINDS, and the largest first."""
    answer: str | None
    reference: str | None
    """The names of the fields between which edits are counted."""
    method: str = ""
    """What better and worse mean here, or why nothing is called so."""
    minor_is_same: bool = True
    """False if the answers are real numbers, so that their moving is all there is."""
    paired: PairedOutputs | None = None
    """None unless both were scored on the same examples."""
    differences: Sequence[Difference] = ()
    runs: tuple[str, str] | None = None
    """The names of the two, if they differ."""
    shown: Sequence[str] = tuple(KINDS)
    """The kinds to list."""
    entries: tuple[Entry, Entry] | None = None
    """The two checkpoints, where they are those of reports."""
    metric: str | None = None
    """What better and worse go by. Without one, they go by the edits."""
    slice_by: str = ""
    slices: Sequence[Slice] = ()

    @property
    def main_fields(self) -> list[str]:
        """Those to show first of an example whose answer has changed."""
        return [name for name in (self.answer, self.reference, *_ALSO_SHOWN) if name]

    def amount_of(self, change: Change) -> str:
        """How much better or worse an example has become."""
        if change.values:
            return "{} {:.4g} to {:.4g}".format(excerpt(self.metric), *change.values)
        return "{} to {} edits".format(*change.errors) if change.errors and not self.metric else ""

    @property
    def of_shown_kinds(self) -> list[Change]:
        return [change for change in self.changes if change.kind in self.shown]

    @property
    def sides(self) -> tuple[str, str]:
        """What to call the two."""
        first, second = (f"{name} " for name in self.runs) if self.runs else ("", "")
        before, after = self.entries or (f"step {self.before}", f"step {self.after}")
        return f"{first}{before}", f"{second}{after}"

    @property
    def untested(self) -> str:
        """Why some differences have no interval."""
        if not (names := [each.metric for each in self.differences if not each.uncertainty]):
            return ""
        why = "the outputs do not add up to the score" if self.paired else "the examples differ"
        return f"There is no interval for {listed(names)}, because {why}."

    @property
    def summary(self) -> str:
        counts, same, aside = self.counts, self.unchanged, ""
        if self.minor_is_same and (minor := counts.pop("minor")):
            same, aside = same + minor, f" ({minor} with minor changes beside the answer)"
        named = [f"{count} {KINDS[kind]}" for kind, count in counts.items() if count]
        return f"of {self.examples} examples, " + ", ".join([*named, f"{same} the same{aside}"])

    @property
    def counts(self) -> dict[str, int]:
        counted = collections.Counter(change.kind for change in self.changes)
        return {kind: counted[kind] for kind in KINDS}

    @property
    def unchanged(self) -> int:
        return self.examples - len(self.changes)


class Side(NamedTuple):
    report: Report
    dataset: str
    entry: Entry

    @property
    def score(self) -> Score:
        return self.entry.score


def kinds_named(names: Sequence[str]) -> list[str]:
    """All, if none is named. Either of a kind's names will do."""
    known = {word: kind for kind, told in KINDS.items() for word in (kind, told)}
    if unknown := [name for name in names if name.strip().lower() not in known]:
        raise BadInputError(f"--kind takes {', '.join(KINDS.values())}, not {listed(unknown)}")
    return [known[name.strip().lower()] for name in names] or list(KINDS)


def entry_named(report: Report, dataset: str, name: str) -> Entry:
    """The checkpoint that a step, a checkpoint's name, `first`, `best` or `latest` stands for.

    A step may be written as the pages print it, such as "step 1,001".
    """
    entries, curves = report.entries[dataset], report.curves_of(dataset)
    live = [entry for entry in entries if not entry.is_abandoned] or entries
    named: dict[str, Entry | None] = {entry.name: entry for entry in entries}
    known = list(named) if len(named) <= 12 else [*list(named)[:3], "...", *list(named)[-8:]]
    named |= {
        "base": next((entry for entry in live if entry.score.is_of_the_base), None),
        "first": live[0],
        "latest": live[-1],
        "best": curves[0].best_entry if curves else None,
    }
    if step := _STEP.fullmatch(word := name.strip().lower().removesuffix(" (abandoned)")):
        word = f"{int(step[1].replace(',', ''))}{step[2] or ''}"
    if not (entry := named.get(word)):
        raise BadInputError(
            f"{dataset} has no score for '{excerpt(name, 40)}'; "
            f"use first, best, latest or one of: {', '.join(known)}"
        )
    return entry


def compare(
    report: Report, dataset: str, before: int | str, after: int | str, slice_by: str = ""
) -> Comparison:
    """Of two checkpoints of one run, each given as for `entry_named`."""
    old, new = (entry_named(report, dataset, str(name)) for name in (before, after))
    return compare_sides(Side(report, dataset, old), Side(report, dataset, new), slice_by)


def compare_sides(old: Side, new: Side, slice_by: str = "") -> Comparison:
    outputs = (_examples(*side) for side in (old, new))
    dataset = " and ".join(dict.fromkeys([old.dataset, new.dataset]))
    comparison = compare_outputs(dataset, old.entry.step, new.entry.step, *outputs)
    directions = {c.metric: c.lower_is_better for c in old.report.curves_of(old.dataset)}
    paired = comparison.paired
    statistics = {
        metric: each
        for metric in directions
        if paired and (each := paired.statistics(metric, old.score, new.score))
    }
    if metric := next(iter(statistics), None):
        comparison = _judged_by(comparison, metric, statistics[metric], directions[metric])
    if slice_by:
        if not (paired and statistics):
            why = "no score is a sum over the outputs" if paired else "the examples differ"
            raise BadInputError(f"these scores cannot be sliced, because {why}")
        slices = slices_of(_categories(new, paired, slice_by), statistics, directions)
        comparison = dataclasses.replace(comparison, slice_by=slice_by, slices=slices)
    found = differences(directions, old.score, new.score, statistics)
    if paired and not any(each.uncertainty for each in found):
        found += filter(None, [paired.exact_answers()])
    runs = None
    if old.report.output_dir != new.report.output_dir:
        runs = old.report.name, new.report.name
    elif old.dataset != new.dataset:
        runs = old.dataset, new.dataset
    return dataclasses.replace(
        comparison, differences=found, runs=runs, entries=(old.entry, new.entry)
    )


def _judged_by(
    comparison: Comparison, metric: str, statistics: Statistics, lower_is_better: bool
) -> Comparison:
    """Sorts the changes into better and worse by what each does to a metric."""
    assert comparison.paired
    effects = statistics.effects(change.index for change in comparison.changes)
    ranked = []
    for change, effect in zip(comparison.changes, effects, strict=True):
        gain = -effect if lower_is_better else effect
        if abs(gain) > _NO_EFFECT:
            old, new = (statistics.value(side[change.index]) for side in statistics[:2])
            values = (old, new) if math.isfinite(old + new) and old != new else None
            kind = "better" if gain > 0 else "worse"
            ranked.append((-abs(gain), dataclasses.replace(change, kind=kind, values=values)))
        elif change.kind in ("better", "worse"):
            ranked.append((0.0, dataclasses.replace(change, kind="changed")))
        else:
            ranked.append((0.0, change))
    ranked.sort(key=lambda pair: (_PLACES[pair[1].kind], pair[0]))
    return dataclasses.replace(
        comparison,
        changes=[change for _, change in ranked],
        metric=metric,
        method=f"Better and worse are by {excerpt(metric)}.",
    )


def _categories(side: Side, paired: PairedOutputs, column: str) -> list[str]:
    """Each example's, from the file of examples or else from a field of its output."""
    with files.reading(directory := side.report.directory(side.dataset)):
        stored = categories.read(directory)
    for name, pairs in stored.items():
        if name.lower() == column.lower() and (by_key := _by_key(pairs)).keys() >= {*paired.keys}:
            return [by_key[key] for key in paired.keys]
    values = paired.field(column)
    found = categories.of_rows([{column: each} for each in values], column)
    if found and values.count(None) < len(values):
        return found[column]
    known = f"use one of {listed(list(stored))}, or " if stored else ""
    raise BadInputError(
        f"{side.dataset} has no categories in a column '{excerpt(column, 40)}'; {known}start the "
        "decoder once with this --slice_by, which scores nothing again"
    )


def _examples(report: Report, dataset: str, entry: Entry) -> list[tuple[Any, Any]]:
    path, step = report.outputs(dataset, entry), entry.name
    if path is None and entry.score.fingerprint is None:
        raise BadInputError(
            f"step {step} was decoded by Lingvo, whose outputs are pickles and are never opened; "
            "decode it again with `decoder --ckpt_dir DIR --once --output_dir NEW`, and use NEW"
        )
    if path is None and entry.suffix:
        raise BadInputError(f"there are no outputs of {entry}")
    if path is None:
        raise BadInputError(
            f"step {step} has no outputs: its scorer or PostProcessDecodeOut returned none"
        )
    try:
        with files.as_os_errors():
            return list(read_outputs(path))
    except OSError as error:
        raise BadInputError(f"cannot read the outputs of step {step}: {excerpt(error)}") from error


def compare_outputs(
    dataset: str,
    before: int,
    after: int,
    old: Iterable[tuple[Any, Any]],
    new: Iterable[tuple[Any, Any]],
) -> Comparison:
    """Pairs examples by key, and those that share a key in their order."""
    olds, news = _by_key(old), _by_key(new)
    keys = list({**olds, **news})
    sampled = keys[:: len(keys) // _SAMPLE + 1]
    sample = [fields_of(side[key]) for key in sampled for side in (olds, news) if key in side]
    answer, reference = _answer_and_reference(sample)
    by_word = any(" " in text for f in sample if isinstance(text := f.get(reference or ""), str))
    changes = []
    for index, key in enumerate(keys):
        if key in olds and key in news and olds[key] == news[key]:
            continue
        first, second = (fields_of(side[key]) if key in side else {} for side in (olds, news))
        errors = _errors(first, second, answer, reference, by_word)
        kind = _kind(first, second, errors, (answer, reference))
        changes.append(Change(key[0], kind, first, second, errors, index))

    changes.sort(
        key=lambda change: (
            _PLACES[change.kind],
            -abs(change.errors[1] - change.errors[0]) if change.errors else 1,
        )
    )
    paired = None
    if keys and olds.keys() == news.keys():
        sides = [olds[key] for key in keys], [news[key] for key in keys]
        paired = PairedOutputs(keys, *sides, answer, reference)
    is_real = {name: isinstance(v, Numbers) for fields in sample for name, v in fields.items()}
    return Comparison(
        *(dataset, before, after, len(keys), changes, answer, reference),
        method=_method(answer, reference, is_real),
        minor_is_same=not (is_real.get(_ANSWER) or all(is_real.values())),
        paired=paired,
    )


def _is_reference(name: str) -> bool:
    return name.rpartition(".")[2].lower() in _REFERENCE_NAMES


def _method(answer: str | None, reference: str | None, is_real: Mapping[str, bool]) -> str:
    if answer:
        pair = f"'{excerpt(answer)}' and '{excerpt(reference)}'"
        return f"Better and worse count the edits between {pair}."
    if not (references := list(filter(_is_reference, is_real))):
        why = "the outputs hold no reference, such as a field named 'target' or 'label'"
    elif is_real.get(_ANSWER) or all(is_real[name] for name in references):
        why = "the answers are real numbers"
    else:
        why = f"no field is plainly the answer to '{excerpt(references[0])}'; name one 'answer'"
    return f"No example is called worse or better, because {why}."


def _by_key(outputs: Iterable[tuple[Any, Any]]) -> dict[tuple[str, int], Any]:
    seen: dict[str, int] = {}
    values = {}
    for key, value in outputs:
        text = key if isinstance(key, str) else json.dumps(key, ensure_ascii=False)
        seen[text] = seen.get(text, 0) + 1
        values[text, seen[text]] = value
    return values


def _answer_and_reference(examples: Sequence[Fields]) -> tuple[str | None, str | None]:
    """The field that is named like a reference, and the one that most often equals it."""
    names = {n: None for f in examples for n, v in f.items() if not isinstance(v, Numbers)}
    references = list(filter(_is_reference, names))
    if not references:
        return None, None
    reference = references[0]
    for usual in (_TOP_HYPOTHESIS, _ANSWER):
        if usual in names:
            return usual, reference
    if any(isinstance(fields.get(_ANSWER), Numbers) for fields in examples):
        return None, None
    candidates = [name for name in names if name not in references]
    hits = collections.Counter(
        name
        for fields in examples
        for name, value in fields.items()
        if name not in references and value == fields.get(reference)
    )
    if hits:
        return hits.most_common(1)[0][0], reference
    return (candidates[0], reference) if len(candidates) == 1 else (None, None)


def _errors(
    before: Fields, after: Fields, answer: str | None, reference: str | None, by_word: bool
) -> tuple[int, int] | None:
    """None unless the answer changed and the reference did not."""
    if answer is None or reference is None:
        return None
    truth, first, second = before.get(reference), before.get(answer), after.get(answer)
    if truth is None or first is None or second is None:
        return None
    if first == second or truth != after.get(reference):
        return None
    wanted = tokens(truth, by_word)
    return (
        edit_distance(wanted, tokens(first, by_word)),
        edit_distance(wanted, tokens(second, by_word)),
    )


def _kind(
    before: Fields, after: Fields, errors: tuple[int, int] | None, main: Iterable[str | None]
) -> str:
    if not before or not after:
        return "only_before" if before else "only_after"
    if errors and errors[0] != errors[1]:
        return "worse" if errors[1] > errors[0] else "better"
    if all(
        name is not None and name in before and before[name] == after.get(name) for name in main
    ):
        return "minor"
    if before.keys() == after.keys() and all(
        value == after[name] or (isinstance(value, Numbers) and isinstance(after[name], Numbers))
        for name, value in before.items()
    ):
        return "minor"
    return "changed"
