"""The small random encoders, and an instance of one in this process."""

import numpy as np

from predictor.engines.connect import connect
from predictor.generation.settings import LanguageSettings
from predictor.models.base import Capability, ModelOptions
from predictor.models.open import open_model
from tests.language.support import made, supervision


def encoder(name):
    return made("encoders", "case_encoders")[0] / name


def answers(name):
    return made("encoders", "case_encoders")[1][name]


def loaded(path, device=None, **settings):
    """A function of feeds, which gives every output."""
    options = ModelOptions(language=LanguageSettings(**settings))
    model = open_model(path, Capability.PREDICT, options)
    instance = model.open(device or connect(model.engine()), supervision())
    instance.restore(str(path))
    instance.compile(0)

    def run(signature="text", **feeds):
        found = model.signature(signature)
        return instance.run(signature, found.convert(feeds), found.all_fetches)

    return run


def as_feeds(inputs):
    if isinstance(inputs[0], str):
        return {"text": inputs}
    return dict(zip(("text", "text_pair"), map(list, zip(*inputs, strict=True)), strict=True))


def padded(rows):
    width = max(map(len, rows))
    return np.array([row + [-1] * (width - len(row)) for row in rows])
