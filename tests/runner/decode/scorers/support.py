"""Small runs of other frameworks, and scorers for them."""

import json
import textwrap

import numpy as np
import tensorflow as tf

from runner.decode.settings import ExamplesSettings

READS_A_NUMBER = """
import numpy as np

def score(checkpoint):
    return {"value": np.load(checkpoint.path)["w"], "step": checkpoint.step}
"""
PATTERN = "model_{step}.npz"


def scorer(directory, source=READS_A_NUMBER):
    """Writes a module, and returns the --scorer that names its function."""
    path = directory / "my_scorer.py"
    path.write_text(textwrap.dedent(source))
    return f"{path}:score"


def save_numbers(run, values):
    """A run in a format of the user's own, with one number at each step."""
    run.mkdir(exist_ok=True)
    for step, value in values.items():
        np.savez(run / PATTERN.format(step=step), w=value)
    return run


def examples(path, metrics, **rest):
    return ExamplesSettings(files=[str(path)], metrics=metrics.split(","), **rest)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def outputs(directory, step):
    lines = (directory / f"outputs-{step:08d}.jsonl").read_text().splitlines()
    return [json.loads(line)["value"] for line in lines]


class Line(tf.Module):
    """y = w x."""

    def __init__(self, w):
        self.w = tf.Variable(float(w))
        self.calls = tf.Variable(int(w))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float32, "x")])
    def __call__(self, x):
        return {"y": self.w * x}


class Replacer(tf.Module):
    """Repeats its text, with one word replaced."""

    def __init__(self, word):
        self.word = tf.Variable(word)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "text")])
    def __call__(self, text):
        return {"said": tf.strings.regex_replace(text, "cat", self.word)}


def export(module, path):
    tf.saved_model.save(module, str(path), signatures=module.__call__.get_concrete_function())
    return path
