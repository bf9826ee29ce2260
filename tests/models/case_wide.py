"""The translation model at a size where arithmetic takes nearly all the time."""

import case_mt
from lingvo import model_registry


@model_registry.RegisterSingleTaskModel
class Transformer(case_mt.Transformer):
    MODEL_DIM, HIDDEN_DIM, HEADS, LAYERS = 256, 1024, 4, 2
    STEPS, LEARNING_RATE = 91, 0.0005
