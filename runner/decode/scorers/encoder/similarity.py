"""An embedding model's examples. Texts are compared by the cosine of their embeddings."""

from collections.abc import Sequence

import numpy as np

from heartbeat.errors import BadInputError
from predictor.encoding.pooling import normalized
from predictor.tensors import Tensors
from runner.decode.scorers.encoder import examples
from runner.decode.scorers.encoder.examples import Output
from runner.decode.scorers.example_files import FileRow

_TRIPLETS = ("anchor", "positive", "negative"), ("query", "positive", "negative")
FORMS = *_TRIPLETS, *(each[:2] for each in _TRIPLETS), ("question", "answer"), *examples.PAIRS


class SimilarityExamples:
    """Pairs with a score are judged by correlation. Without one, the second text must be found.

    It must then be nearer to the first than the row's negative is, or without a negative, nearer
    than the second text of any other row.
    """

    fetches: Sequence[str] = ("embedding",)

    def __init__(self, rows: Sequence[FileRow], field: str) -> None:
        self._texts = examples.each_of(rows, lambda row: examples.texts_of(row, FORMS))
        self._is_scored = examples.target_of(rows[0], field) is not None
        self._scores = examples.each_of(rows, lambda row: self._score(row, field))
        distinct = dict.fromkeys(text for texts in self._texts for text in texts)
        self._places = {text: place for place, text in enumerate(distinct)}
        self.feeds = {"text": examples.as_feed(list(distinct))}
        self.usual_metrics: Sequence[str] = (
            ["spearman", "pearson"] if self._is_scored else ["accuracy"]
        )
        self.takes = {"numbers" if self._is_scored else "labels"}

    def outputs(self, found: Tensors, wants_labels: bool) -> list[Output]:
        vectors = normalized(found["embedding"])

        def of(texts: Sequence[str]) -> np.ndarray:
            return vectors[[self._places[text] for text in texts]]

        corpus = list(dict.fromkeys(texts[1] for texts in self._texts))
        of_corpus, outputs = of(corpus), list[Output]()
        for (first, *others), score in zip(self._texts, self._scores, strict=True):
            own = vectors[self._places[first]]
            if self._is_scored:
                judged = {"source_pair": others[0], "target": score}
                outputs.append({"source": first, **judged, "answer": float(of(others)[0] @ own)})
                continue
            # The negative comes first, so that it wins a tie.
            choices = others[::-1] if others[1:] else corpus
            nearest = np.argmax((of(choices) if others[1:] else of_corpus) @ own)
            outputs.append({"source": first, "target": others[0], "answer": choices[nearest]})
        return outputs

    def _score(self, row: FileRow, field: str) -> float | None:
        if ((given := examples.target_of(row, field)) is not None) != self._is_scored:
            raise BadInputError("either every row has a score, or none has")
        return examples.number_of(given) if self._is_scored else None
