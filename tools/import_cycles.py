"""python tools/import_cycles.py PACKAGE...: fails if some files import each other in a circle.

Imports inside functions and those for type checking count too. import-linter's own contract for
cycles compares whole packages, and so would forbid a package to import two ways with another.
"""

import graphlib
import sys

import grimp


def main(packages: list[str]) -> None:
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        sys.exit(f"an import cycle: {' imports '.join(reversed(error.args[1]))}")


if __name__ == "__main__":
    main(sys.argv[1:])
