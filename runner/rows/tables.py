"""Reads CSV, TSV, Parquet and Arrow. A column is found by its name, in any letter case."""

import csv
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from heartbeat.errors import BadInputError, excerpt, listed
from predictor import files
from runner.rows.lines import LONGEST_LINE, Line, read_lines

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}
_LINES_ABOVE_THE_HEADER = 50
_ROWS_AT_ONCE = 256
_JSON = "extension<arrow.json>"


def read_delimited(
    path: str,
    format: str,
    needed: Collection[str],
    others: Collection[str],
    takes_all: bool = False,
) -> Iterator[Line]:
    """Each row's wanted cells, as a JSON object of strings.

    The header is the first line that names one of `needed`, and it shows the separator. Spaces
    belong to their cells, unless the header has one after every separator, as in `x, target`.
    """
    csv.field_size_limit(LONGEST_LINE)
    lines, above = read_lines([path], keep_blank=True), []
    for line in itertools.islice(lines, _LINES_ABOVE_THE_HEADER):
        if line.problem:
            raise BadInputError(f"{line.place}: {line.problem}")
        splits = {mark: _cells(line.text, mark) for mark in _SEPARATORS[format]}
        mark = max(splits, key=lambda mark: len(_columns(splits[mark], needed, line.source)))
        if _columns(splits[mark], needed, line.source):
            columns = _columns(splits[mark], [*needed, *others], line.source)
            rest = _remaining(splits[mark], columns) if takes_all else {}
            width = max(place for place, name in enumerate(splits[mark], 1) if name.strip())
            yield from _rows(lines, mark, _is_padded(line.text, mark), columns, rest, width)
            return
        above += [line] if line.text.strip() else []
    if above:
        raise BadInputError(
            f"{above[0].source} has no header that names a column {listed(list(needed))}; "
            f"it starts with '{excerpt(above[0].text, 80)}'. If it is not a table, pass "
            "--input_format"
        )


def _cells(text: str, mark: str) -> list[str]:
    return next(csv.reader([text], delimiter=mark, skipinitialspace=mark != "\t"), [])


def _is_padded(header: str, mark: str) -> bool:
    names = [name for name in next(csv.reader([header], delimiter=mark))[1:] if name.strip()]
    return mark != "\t" and bool(names) and all(name.startswith(" ") for name in names)


def _rows(
    lines: Iterator[Line],
    mark: str,
    is_padded: bool,
    columns: dict[str, int],
    rest: dict[str, int],
    width: int,
) -> Iterator[Line]:
    """A row may end before the columns of `rest`."""
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.text + "\n"

    reader = csv.reader(texts(), delimiter=mark, skipinitialspace=is_padded, strict=True)
    while True:
        taken.clear()
        problem, cells = None, []
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"the row is badly quoted: {error}"
        if problem and len(taken) > 1:
            # The rows that the open quote swallowed would otherwise go missing.
            raise BadInputError(f"{taken[0].place}: {problem}")
        problem = problem or next((line.problem for line in taken if line.problem), None)
        if not problem and not any(cell.strip() for cell in cells):
            continue
        if not problem and (len(cells) <= max(columns.values()) or "".join(cells[width:]).strip()):
            problem = f"the row has {len(cells)} cells and the header {width}; quote any '{mark}'"
        row = {name: cells[place] for name, place in (rest | columns).items() if place < len(cells)}
        yield Line(taken[0].source, taken[0].number, json.dumps(row), problem)


def read_columnar(
    path: str,
    format: str,
    needed: Collection[str],
    others: Collection[str],
    takes_all: bool = False,
) -> Iterator[dict[str, Any]]:
    """Each row's wanted columns, from Parquet or from an Arrow stream. A null is left out."""
    import pyarrow
    import pyarrow.parquet

    try:
        with files.as_os_errors(), files.open_to_read(path) as file:
            source = file if files.is_local(path) else pyarrow.BufferReader(file.read())
            is_arrow = format == "arrow"
            table = (pyarrow.ipc.open_stream if is_arrow else pyarrow.parquet.ParquetFile)(source)
            schema = table.schema if is_arrow else table.schema_arrow
            if not _columns(names := schema.names, needed, path):
                raise BadInputError(
                    f"{path} has no column {listed(list(needed))}; it has {listed(names, 20)}"
                )
            places = _columns(names, [*needed, *others], path)
            places |= _remaining(names, places) if takes_all else {}
            columns = {name: schema.field(at) for name, at in places.items()}
            read = [field.name for field in columns.values()]
            has_json = {name for name, field in columns.items() if _JSON in str(field.type)}
            for batch in table if is_arrow else table.iter_batches(_ROWS_AT_ONCE, columns=read):
                for row in batch.select(read).to_pylist():
                    yield {
                        name: _decoded(value, field.type) if name in has_json else value
                        for name, field in columns.items()
                        if (value := row[field.name]) is not None
                    }
    except (OSError, pyarrow.ArrowException, json.JSONDecodeError) as error:
        raise BadInputError(f"cannot read {path} as {format.title()}: {excerpt(error)}") from error


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores objects whose fields vary, such as messages with tool calls, as JSON."""
    if isinstance(value, str) and _JSON in str(kind):
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    return [_decoded(item, kind.value_type) for item in value] if isinstance(value, list) else value


def _remaining(header: Sequence[str], taken: dict[str, int]) -> dict[str, int]:
    named = {name.strip(): at for at, name in enumerate(header) if at not in taken.values()}
    return {name: at for name, at in named.items() if name and name not in taken}


def _columns(header: Sequence[str], wanted: Collection[str], source: str) -> dict[str, int]:
    """The place of each wanted name that is there. An exact match comes before a loose one."""
    found = {}
    for name in wanted:
        places = [at for at, cell in enumerate(header) if cell == name] or [
            at
            for at, cell in enumerate(header)
            if cell not in wanted and _plain(cell) == _plain(name)
        ]
        if len(places) > 1:
            raise BadInputError(f"{source} has {len(places)} columns named '{excerpt(name, 60)}'")
        if places:
            found[name] = places[0]
    return found


def _plain(name: str) -> str:
    return "_".join(name.casefold().split())
