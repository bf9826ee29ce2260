"""Stores the categories of a dataset's examples beside its scores, for `--slice_by`."""

from heartbeat.errors import BadInputError, excerpt, listed
from predictor.checkpoints import categories
from runner.decode.scorers import ScoringTask
from runner.decode.scorers.example_metrics import sources_and_measures

_COLUMNS_OF_ANY_TABLE = ("prompt", "text", "messages", "instruction", "question", "label")


def store_categories(task: ScoringTask) -> list[str]:
    """Returns their columns. A graph's examples may be large, so are read again only if asked."""
    settings, asked = task.settings, task.settings.slice_by
    if not (settings.examples and settings.examples.files) or task.is_of_the_loss:
        return []
    if task.dataset not in settings.dataset_names or (task.layout.holds_graphs and not asked):
        return []
    needed = [*filter(None, [asked]), settings.examples.target_field, *_COLUMNS_OF_ANY_TABLE]
    try:
        sources, _ = sources_and_measures(settings, task.dataset, ["loss"], checks_best=False)
        rows = [] if settings.examples.references else sources.rows(needed)
    except BadInputError:
        if asked:
            raise
        # The scorer has read the file in its own way, and nobody has asked for this.
        return []
    columns = categories.of_rows([row.columns for row in rows], asked)
    categories.write(task.directory, [row.key for row in rows], columns)
    return list(columns)


def require_column(asked: str, found: list[str]) -> None:
    if asked and asked.lower() not in map(str.lower, found):
        raise BadInputError(
            f"--slice_by needs a column of --examples with up to {categories.MOST_CATEGORIES} "
            f"short values, and '{excerpt(asked, 40)}' is none"
            + (f"; these are: {listed(sorted(set(found)))}" if found else "")
        )
