from tests.predictor.seq2seq.support import few_sizes  # noqa: F401
