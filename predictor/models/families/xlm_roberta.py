"""XLM-RoBERTa, which differs from RoBERTa only in its tokenizer."""

from predictor.models.families import roberta

DEFAULTS = roberta.DEFAULTS | {"vocab_size": 30522}

from_config = roberta.from_config
