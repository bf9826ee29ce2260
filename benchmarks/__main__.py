"""python -m benchmarks [NAME...]: runs the named benchmarks, or all, and prints one table."""

import importlib
import pkgutil
import sys
from pathlib import Path

import predictor  # noqa: F401  Makes Lingvo importable.
from benchmarks.harness import HEADER, processor
from heartbeat.threads import cores


def main(names: list[str]) -> None:
    here = Path(__file__).parent
    names = names or [
        module.name
        for module in pkgutil.iter_modules([str(here)])
        if module.name not in ("__main__", "harness", "peers")
    ]
    if names != ["accelerator"]:
        # It sets the environment that the test models read, which also keeps JAX on the CPU.
        importlib.import_module("tests.runs")
    print(f"On {processor()}, with {cores()} cores.\n")
    print(HEADER, flush=True)
    for name in names:
        for result in importlib.import_module(f"benchmarks.{name}").measure():
            print(result.row(), flush=True)


main(sys.argv[1:])
