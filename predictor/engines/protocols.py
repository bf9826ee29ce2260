"""What a supervisor needs of the things that it keeps alive. No framework is imported here."""

from typing import Protocol


class Instance(Protocol):
    """What a job needs in order to start, fill and replace any model."""

    def restore(self, prefix: str | None) -> None:
        """Loads a checkpoint, or random weights for None. The first call may overlap `compile`."""

    def compile(self, timeout: float) -> None:
        """Does, once, all that needs no weights."""

    def close(self) -> None:
        """Cancels running calls and frees the weights. It returns even if the device is frozen."""
