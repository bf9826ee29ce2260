"""Ways to compare a model's answer with a target. None of them runs or evaluates the answer."""

import collections
import json
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

# A minus directly after a number or a word is a subtraction or a hyphen, and not a sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?[$€£]?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3}){1,99}(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300})"
    r"(?:(?P<exponent>[eE][-+]?\d{1,2}(?!\d))|/(?P<divisor>[1-9]\d{0,99}))?"
)
_DECIMAL_COMMA = re.compile(r"(?<![\d,.])(\d+),(\d{1,2}|\d{4,})(?!,?\d)")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
# Chinese and Japanese have no spaces, so each of their characters is a word.
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_WORD = rf"[\p{{L}}\p{{M}}\p{{N}}--[{_IDEOGRAPHS}]]+|[{_IDEOGRAPHS}]"
_OBJECT_START = re.compile(r'\{\s*"')
# Mistral's newer models write the name outside the object.
_NAME_BEFORE = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]$")
_ARGUMENTS = ("arguments", "parameters")
_DECODER = json.JSONDecoder()


def last_number(text: str) -> Fraction | None:
    """1,000, 1000, 1000.0 and 1e3 are one number, and so are 0.5 and 1/2."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("{,}", ","))
    if not (found := list(_NUMBER.finditer(_DECIMAL_COMMA.sub(r"\1.\2", text)))):
        return None
    last = found[-1]
    size = Fraction(last["digits"].replace(",", "") + (last["exponent"] or ""))
    return (-size if last["sign"] else size) / int(last["divisor"] or 1)


def as_number(text: str) -> Fraction | str:
    """The last number in the text, or the text if it has none."""
    number = last_number(text)
    return text if number is None else number


def as_meant(text: str) -> Fraction | str:
    """The number that the whole text is, or else the text."""
    return as_number(text) if _NUMBER.fullmatch(text) else text


def majority(votes: Sequence[Any]) -> int:
    """The index of the first of the commonest votes. An empty one counts only if all are empty."""
    counts = collections.Counter(vote for vote in votes if vote != "")
    return votes.index(counts.most_common(1)[0][0]) if counts else 0


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def rouge(order: int | None, answer: str, target: str) -> float:
    """The F-measure of n-grams of this `order`, or for None of the longest common subsequence."""
    import regex
    from rapidfuzz.distance import LCSseq

    sides = [regex.findall(_WORD, text.lower(), regex.V1) for text in (answer, target)]
    if order is None:
        shared, total = LCSseq.similarity(*sides), sum(map(len, sides))
    else:
        ours, theirs = (
            collections.Counter(zip(*(words[n:] for n in range(order)), strict=False))
            for words in sides
        )
        shared, total = (ours & theirs).total(), ours.total() + theirs.total()
    return 2 * shared / max(total, 1)


def tool_calls(text: str) -> list[str]:
    """The calls that are written as JSON in the text, each in one spelling, sorted."""
    calls, at = [], 0
    while start := _OBJECT_START.search(text, at):
        try:
            call, at = _DECODER.raw_decode(text, start.start())
            if name := _NAME_BEFORE.search(text, max(start.start() - 200, 0), start.start()):
                call = {"name": name[1], "arguments": call}
            call = call["function"] if isinstance(call.get("function"), dict) else call
            given = next((call[key] for key in _ARGUMENTS if key in call), None)
            if isinstance(call.get("name"), str) and given is not None:
                given = json.loads(given) if isinstance(given, str) else given
                calls.append(json.dumps([call["name"], _plain(given)], sort_keys=True))
        except (ValueError, RecursionError):
            at = max(at, start.end())
    return sorted(calls)


def _plain(value: Any) -> Any:
    """2.0 is 2, and a null argument is one that was left out."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
