"""The `decoder` command on a disk that fails with EIO for as long as a file says which calls do.

Run it as `python -m tests.runner.decode.flaky_disk SWITCH ARGUMENTS...`. Each failure adds a byte
to SWITCH.count.
"""

import errno
import os
import sys
from pathlib import Path

from predictor import files
from runner.cli.main import main


def flaky(kind, real, switch):
    def call(path, *arguments, **options):
        try:
            fails = switch.read_text() == kind and str(path).startswith(f"{switch.parent}/run")
        except FileNotFoundError:
            fails = False
        if fails:
            with open(f"{switch}.count", "ab") as count:
                count.write(b".")
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
        return real(path, *arguments, **options)

    return call


if __name__ == "__main__":
    switch = Path(sys.argv.pop(1))
    for module, name, kind in (
        (os, "listdir", "listings"),
        (os, "stat", "stats"),
        (files, "read_bytes", "reads"),
        (files, "open_to_read", "reads"),
    ):
        setattr(module, name, flaky(kind, getattr(module, name), switch))
    main()
