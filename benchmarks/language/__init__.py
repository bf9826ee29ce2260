"""The language engine beside its peers. `language.large` and the like run one part."""

from collections.abc import Iterator

from benchmarks.harness import Result


def measure() -> Iterator[Result]:
    from benchmarks.language import large, scoring, small

    for part in (small, scoring, large):
        yield from part.measure()
