"""A classifier's examples: a text or a pair, and its label. The loss is that of transformers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from heartbeat.errors import BadInputError, excerpt, listed
from predictor.encoding.pooling import log_softmax
from predictor.layers.encoder import ClassificationHead
from predictor.tensors import Tensors
from runner.decode.scorers.encoder import examples
from runner.decode.scorers.encoder.examples import Output
from runner.decode.scorers.example_files import FileRow

FORMS = *examples.PAIRS, *((name,) for name in ("text", "sentence", "input", "source", "content"))
_USUAL_METRICS = {
    "single_label_classification": ("loss", "accuracy", "f1", "matthews"),
    "multi_label_classification": ("loss", "accuracy", "f1"),
    "regression": ("loss", "pearson", "spearman"),
}
_SCORES_KEPT = 32


class LabelledExamples:
    fetches: Sequence[str] = "logits", "scores", "tokens"

    def __init__(self, rows: Sequence[FileRow], field: str, head: ClassificationHead) -> None:
        self._labels, self._problem = head.labels, head.problem_type
        self._ids = {str(number): number for number in range(len(head.labels))}
        self._ids |= {name: number for number, name in enumerate(head.labels)}
        self._texts = examples.each_of(rows, lambda row: examples.texts_of(row, FORMS))
        self._targets = examples.each_of(rows, lambda row: self._target(row, field))
        self.feeds = {
            "text": examples.as_feed([texts[0] for texts in self._texts]),
            "text_pair": examples.as_feed(["".join(texts[1:]) for texts in self._texts]),
        }
        self.usual_metrics: Sequence[str] = _USUAL_METRICS[self._problem]
        self.takes = {"likelihoods", "numbers" if self._problem == "regression" else "labels"}
        if self._problem == "regression" and np.isin(self._targets, (0, 1)).all():
            self.takes.add("labels")

    def outputs(self, found: Tensors, wants_labels: bool) -> list[Output]:
        outputs = []
        for index, (texts, target) in enumerate(zip(self._texts, self._targets, strict=True)):
            output: Output = dict(zip(("source", "source_pair"), texts, strict=False))
            output |= self._judged(found["logits"][index].astype(float), target, wants_labels)
            if len(self._labels) <= _SCORES_KEPT:
                output["scores"] = found["scores"][index].tolist()
            # Each example counts once in the loss, however long it is.
            outputs.append(output | {"tokens": int(found["tokens"][index]), "weight": 1})
        return outputs

    def _judged(self, logits: np.ndarray, target: Any, wants_labels: bool) -> Output:
        if self._problem == "single_label_classification":
            answer = int(logits.argmax())
            return {
                "target": self._labels[target],
                "answer": self._labels[answer],
                "target_id": target,
                "answer_id": answer,
                "num_labels": len(self._labels),
                "loss": -float(log_softmax(logits)[target]),
            }
        chosen = {"target": _plain((target > 0.5) * 1), "answer": _plain((logits > 0) * 1)}
        if self._problem == "multi_label_classification":
            return chosen | {"loss": float((np.logaddexp(0, logits) - logits * target).mean())}
        loss = {"loss": float(np.square(logits - target).mean())}
        if wants_labels:
            return chosen | {"target_numbers": _plain(target), "numbers": _plain(logits)} | loss
        return {"target": _plain(target), "answer": _plain(logits)} | loss

    def _target(self, row: FileRow, field: str) -> Any:
        if (given := examples.target_of(row, field)) is None:
            raise BadInputError("the row has no label; --target_field names the field that does")
        items = given if isinstance(given, list) else [given]
        if self._problem == "single_label_classification":
            return self._id(items[0] if len(items) == 1 else given)
        are_numbers = len(items) == len(self._labels) and all(
            isinstance(each, int | float) and 0 <= each <= 1 for each in items
        )
        if self._problem == "multi_label_classification" and not are_numbers:
            return np.isin(np.arange(len(self._labels)), list(map(self._id, items))).astype(float)
        if len(items) != len(self._labels):
            raise BadInputError(f"the target must be {len(self._labels)} numbers")
        return np.array(list(map(examples.number_of, items)))

    def _id(self, label: Any) -> int:
        """A string is a label's name if there is such a label. A number is always an id."""
        if isinstance(label, int | float) and label in range(len(self._labels)):
            return int(label)
        if isinstance(label, str) and label.strip() in self._ids:
            return self._ids[label.strip()]
        raise BadInputError(
            f"the label '{excerpt(label, 60)}' is neither an id from 0 to {len(self._labels) - 1} "
            f"nor one of {listed(self._labels, 10)}"
        )


def _plain(values: np.ndarray) -> Any:
    return values.item() if values.size == 1 else values.tolist()
