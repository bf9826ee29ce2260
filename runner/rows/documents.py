"""Reads a .json file, which may hold one array of rows as well as a row on each line."""

import itertools
import json
import re
from collections.abc import Callable, Iterator

from heartbeat.errors import BadInputError
from runner.rows.lines import LONGEST_LINE, Line

_DECODER = json.JSONDecoder()
_BETWEEN_ITEMS = re.compile(r"\s*,?\s*")


def items_or_lines(lines: Iterator[Line], is_one_row: Callable[[str], bool]) -> Iterator[Line]:
    """The items of an array, numbered from 1, or else `lines` as they are.

    The file is JSON Lines if its first line is a whole value and more follow. `is_one_row` says
    whether a lone array is itself a row, as a lone feed's value is.
    """
    head = list(itertools.islice(lines, 2))
    if not head or (len(head) == 2 and _fault(head[0].text) is None):
        yield from itertools.chain(head, lines)
        return
    source, text = head[0].source, _joined(itertools.chain(head, lines))
    if fault := _fault(text):
        raise BadInputError(f"{source} is neither one JSON document nor JSON Lines: {fault}")
    if not text.lstrip().startswith("[") or is_one_row(text):
        yield Line(source, head[0].number, text.strip())
        return
    # Each item keeps its own text, so that it is parsed and checked just as a line is.
    at = text.index("[") + 1
    for number in itertools.count(1):
        at = _BETWEEN_ITEMS.match(text, at).end()  # type: ignore[union-attr]
        if text[at] == "]":
            return
        start, at = at, _DECODER.raw_decode(text, at)[1]
        yield Line(source, number, text[start:at])


def _joined(lines: Iterator[Line]) -> str:
    """Blank lines are put back, so that the parser's errors name the right line."""
    parts, size, number = [], 0, 1
    for line in lines:
        if line.problem:
            raise BadInputError(f"{line.place}: {line.problem}")
        parts.append("\n" * (line.number - number) + line.text)
        size, number = size + len(parts[-1]), line.number
        if size > LONGEST_LINE:
            raise BadInputError(
                f"{line.source} is not JSON Lines, and one JSON document may have at most "
                f"{LONGEST_LINE:,} characters"
            )
    return "".join(parts)


def _fault(text: str) -> str | None:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        return str(error)
    return None
