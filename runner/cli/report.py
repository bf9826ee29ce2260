"""decoder report --ckpt_dir DIR [--ckpt_dir DIR...] [--html FILE] [--compare BEFORE,AFTER]

Prints runs' scores by dataset and step, whether this decoder or Lingvo's wrote them. With
--compare, it says whether two checkpoints differ by more than chance, and lists the changes.
"""

import dataclasses
import gc
import logging
import sys
from collections.abc import Iterable, Sequence

from absl.flags import FlagValues

from heartbeat.errors import BadInputError, OutputError
from predictor import files
from runner.cli import console, options
from runner.report.compare import Comparison, Side, compare_sides, kinds_named
from runner.report.curves import Report
from runner.report.read import named, read_report, sides_named

log = logging.getLogger(__name__)


def define_flags(flags: FlagValues) -> None:
    define = options.Definer(flags)
    define.repeated(
        "ckpt_dir", "A log directory or one of its decoder_<dataset>/. May be repeated."
    )
    define.repeated("output_dir", "Where the scores are, if the decoder was given this flag.")
    define.texts("dataset", "", "The datasets to show, separated by commas. By default all.")
    define.texts("metrics", "", "The metrics to show. By default all but counts and speed.")
    define.text("best_metric", "", "The metric to put first, and that `best` in --compare is by.")
    options.define_direction_flag(flags)
    define.texts("compare", "", "Two of STEP, base, first, best, latest, or RUN:STEP.")
    define.texts("kind", "", "List only these kinds of change, such as worse.")
    define.text("slice_by", "", "Give each metric by this column, by default from first to best.")
    define.choice("format", "text", ["text", "csv", "json"], "What to print.")
    define.text("html", "", "Also write the curves, and any comparison, to this one file.")


def run(flags: FlagValues, rest: Sequence[str]) -> int:
    from runner.report import formats

    if not flags.output_dir:
        options.require(flags, "ckpt_dir")
    if flags.best_lower_is_better is not None:
        options.require(flags, "best_metric")
    compared = flags.compare or (["first", "best"] if flags.slice_by else [])
    if flags.kind and not compared:
        options.require(flags, "compare")
    if flags.output_dir and len(flags.ckpt_dir) > len(flags.output_dir):
        raise BadInputError("give each run as --ckpt_dir, or each as --output_dir")
    paths = [*flags.ckpt_dir, *flags.output_dir, *flags.compare]
    if not files.is_local(flags.html) or any("://" in p and not files.in_bucket(p) for p in paths):
        console.import_tensorflow(flags.verbose)

    def read(path: str, is_output_dir: bool = bool(flags.output_dir)) -> Report:
        return read_report(
            path,
            path if is_output_dir else "",
            flags.dataset,
            flags.metrics,
            flags.best_metric,
            flags.best_lower_is_better,
        )

    given = [each for text in flags.output_dir or flags.ckpt_dir for each in _paths(text)]
    reports, comparison = named(list(map(read, dict.fromkeys(given)))), None
    if compared:
        reports, (old, new) = sides_named(reports, compared, lambda path: read(path, False))
        comparison = _compare(old, new, flags.slice_by)
        comparison = dataclasses.replace(comparison, shown=kinds_named(flags.kind))
    if flags.html:
        from runner.pages.report import write_html

        write_html(flags.html, reports, comparison)
        log.info("wrote %s", flags.html)
    if comparison:
        lines = getattr(formats, f"comparison_{flags.format}")(comparison)
    else:
        lines = getattr(formats, f"scores_{flags.format}")(*reports)
    _print(lines, is_for_people=flags.format == "text" or sys.stdout.isatty())
    return 0


def _paths(text: str) -> list[str]:
    return [text] if "," not in text or files.exists(files.absolute(text)) else text.split(",")


def _compare(old: Side, new: Side, slice_by: str) -> Comparison:
    # Millions of objects and no cycles: collecting them again and again is wasted.
    gc.disable()
    try:
        return compare_sides(old, new, slice_by)
    finally:
        gc.freeze()
        gc.enable()


def _print(lines: Iterable[str], is_for_people: bool) -> None:
    """Programs get the exact text, in UTF-8. A terminal gets no control characters."""
    encoding = sys.stdout.encoding if is_for_people else "utf-8"
    try:
        for line in lines:
            text = console.printable(line) if is_for_people else line
            sys.stdout.buffer.write(text.encode(encoding, "backslashreplace") + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write the report: {error.strerror}") from error
