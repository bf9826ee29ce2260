"""The `decoder` command, with fewer programs for every host to compile."""

from predictor.backends import CpuBackend
from runner.cli.main import main

if __name__ == "__main__":
    CpuBackend.prompt_sizes = (32,)
    main()
