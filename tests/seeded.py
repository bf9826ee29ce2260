"""python -m tests.seeded SEED ARGUMENTS...: the `decoder` command, with no chance left in it.

Lingvo applies a task's `random_seed` to its weights only in a graph that has a seed, and its
trainer gives the graph none. A model cannot set one itself, as that would also seed its decoding.
"""

import sys

import numpy as np

from runner.cli import imports
from runner.cli.main import main


def seed_every_graph(seed):
    tf = imports.tensorflow()
    unseeded = tf.Graph.__init__

    def seeded(graph):
        unseeded(graph)
        graph.seed = seed

    tf.Graph.__init__ = seeded


if __name__ == "__main__":
    seed = int(sys.argv.pop(1))
    seed_every_graph(seed)
    # A multi-task model draws the next task with NumPy.
    np.random.seed(seed)
    main()
