"""Pins that belong to one process, in a run that several may share.

A server's are `serve_pins/v1-<slot>/<checkpoint>-<digest of its sizes and times>/`. Each server
locks a slot, and a restarted one takes the first that is free, with the checkpoints that were
served before. Each pin has its own directory, so a checkpoint that is overwritten under the same
name does not displace the one that is being served.

A job that needs one checkpoint only while it lives has `generate_pins/v1-<random>/pin/`.
"""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from heartbeat.errors import BadCheckpointError, UnreadableCheckpointError, excerpt
from predictor import digests, files
from predictor.checkpoints.layouts import Checkpoint, Layout, Run
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.pin import Pins

log = logging.getLogger(__name__)

_MOST_SLOTS = 256
_PLACE = re.compile(r".+-[0-9a-f]{16}")


class PinStore:
    """Without a directory it pins nothing. Not thread-safe."""

    def __init__(self, directory: str | None, layout: Layout = BUNDLE) -> None:
        self._layout = layout
        self._directory = directory
        self._places: dict[str, Pins] = {}
        """The directory of each pin, by its path."""
        for name in filter(_PLACE.fullmatch, files.names_in(directory) if directory else ()):
            place = os.path.join(directory or "", name)
            self._places[place] = Pins(place, layout)
            if not self._places[place].all():
                self._remove(place)

    def all(self) -> list[Checkpoint]:
        return [pin for pins in self._places.values() for pin in pins.all()]

    def pin(self, checkpoint: Checkpoint) -> Checkpoint:
        """The pinned copy of `checkpoint`, or itself if there can be none.

        Given one of its own pins that has been written through, it drops that pin and raises
        BadCheckpointError.
        """
        if self._directory is None:
            return checkpoint
        name = checkpoint.name
        if own := self._places.get(os.path.dirname(checkpoint.prefix)):
            if own.is_written_through(name):
                self._remove(own.directory)
                raise BadCheckpointError(f"{name} has been overwritten in place, and its pin too")
            return checkpoint
        version = repr(checkpoint.stamps) + "".join(checkpoint.rewrites)
        digest = hashlib.sha256(version.encode()).hexdigest()[:16]
        place = os.path.join(self._directory, f"{name}-{digest}")
        pins = self._places.get(place) or Pins(place, self._layout)
        earlier = None if pins.is_written_through(name) else pins.get(name)
        if pin := earlier or pins.pin(checkpoint):
            self._places[place] = pins
            return pin
        self._remove(place)
        if files.in_bucket(checkpoint.prefix) or checkpoint.overwritten:
            raise UnreadableCheckpointError(f"cannot copy {checkpoint.path} to {self._directory}")
        log.warning("cannot pin %s in %s", name, self._directory)
        return checkpoint

    def unpin(self, checkpoint: Checkpoint) -> None:
        if (place := os.path.dirname(checkpoint.prefix)) in self._places:
            self._remove(place)

    def _remove(self, place: str) -> None:
        self._places.pop(place, None)
        with digests.relinking([place]):
            shutil.rmtree(place, ignore_errors=True)

    def keep_only(self, kept: Collection[Checkpoint]) -> None:
        for pin in self.all():
            if pin not in kept:
                self.unpin(pin)


@contextlib.contextmanager
def pin_store(output_dir: str, worker_is_remote: bool, layout: Layout) -> Iterator[PinStore]:
    """Pins under `output_dir`, or failing that in a temporary directory."""
    with contextlib.ExitStack() as stack:
        directory: str | None
        try:
            directory = _lock_slot(os.path.join(output_dir, "serve_pins"), stack)
        except OSError as error:
            # Another machine cannot read this one's temporary files.
            directory = None
            if not worker_is_remote:
                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="decoder-pins-"))
            log.log(
                logging.INFO if directory else logging.WARNING,
                "cannot pin checkpoints under %s (%s); %s",
                output_dir,
                excerpt(error),
                f"using {directory}" if directory else "pass --output_dir, or none is pinned",
            )
        yield PinStore(directory, layout)


def _lock_slot(root: str, stack: contextlib.ExitStack) -> str:
    if not files.is_local(root):
        raise OSError("it is not a local path")
    for slot in range(_MOST_SLOTS):
        directory = os.path.join(root, f"v1-{slot}")
        os.makedirs(directory, exist_ok=True)
        with contextlib.suppress(BlockingIOError):
            stack.enter_context(files.lock(directory + ".lock"))
            return directory
    raise OSError(f"all {_MOST_SLOTS} slots are taken")


@contextlib.contextmanager
def pins_for_now(run: Run, layout: Layout) -> Iterator[Pins]:
    """Inside the run, for as long as the block lasts. Those that killed jobs left are removed."""
    if not files.is_local(run.log_dir):
        raise OSError("an object store has no hard links")
    root = Path(run.log_dir, "generate_pins")
    root.mkdir(exist_ok=True)
    # A job makes `pin` only once it holds its lock.
    for other in root.glob("v1-*/pin"):
        with contextlib.suppress(OSError), files.lock(other.parent / "lock"):
            shutil.rmtree(other.parent)
    own = Path(tempfile.mkdtemp(prefix="v1-", dir=root))
    try:
        # A worker may run as another user.
        own.chmod(0o755)
        with files.lock(own / "lock"):
            yield Pins(str(own / "pin"), layout)
    finally:
        shutil.rmtree(own, ignore_errors=True)
        with contextlib.suppress(OSError):
            root.rmdir()
