"""The training runs that the other tests stand on."""

import numpy as np
import tensorflow as tf

from tests import runs


def test_a_model_starts_from_the_same_weights_every_time(tmp_path):
    model = "case_image.Digits"
    runs.train(model, tmp_path, "--model_params_override=train.max_steps:1")
    kept, again = (
        tf.train.load_variable(str(runs.checkpoints(run)[0]), "digits/extract/w/var")
        for run in (runs.trained(model), tmp_path)
    )
    # The kept run may be another processor's, whose first step went the other way.
    np.testing.assert_allclose(again, kept, atol=0.021)
