"""What the compiler made of a model, as text and as JSON."""

import dataclasses
import re
from typing import Any

FORMAT = 1
_UNITS = {"B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_SIZE = r"(?P<number>[\d.]+)(?P<unit>[BKMGT])"


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Bytes are those of one chip."""

    model: str
    topology: str
    chips: int
    partitions: int
    inputs: list[list[int]]
    compiles: bool | None
    """None for an estimate, which no compiler has seen."""
    hbm_bytes: int
    weight_bytes: int
    memory_bytes: int | None
    """The weights, inputs, outputs, temporaries and code. None if the compiler did not say."""
    compile_seconds: float
    error: str | None = None
    cache_bytes: int = 0
    cache_tokens: int = 0
    hosts: int = 1
    """Those that the job is to be started on."""

    @property
    def is_estimate(self) -> bool:
        return self.compiles is None

    @property
    def over_bytes(self) -> int:
        return max((self.memory_bytes or 0) - self.hbm_bytes, 0)

    @property
    def fits(self) -> bool:
        return self.compiles is not False and not self.over_bytes

    def as_json(self) -> dict[str, Any]:
        derived = {"fits": self.fits, "over_bytes": self.over_bytes, "estimate": self.is_estimate}
        return {"format": FORMAT, **dataclasses.asdict(self), **derived}

    def as_text(self) -> str:
        if self.over_bytes:
            outcome = f"does not fit: it needs {size(self.over_bytes)} more HBM on each chip"
        elif self.is_estimate:
            outcome = "fits"
        else:
            outcome = "compiles and fits" if self.compiles else "does not compile"
        shapes = ", ".join("x".join(map(str, shape)) or "scalar" for shape in self.inputs)
        rows = {"chips": f"{self.partitions} used of {self.chips}", "inputs": shapes}
        if self.hosts > 1:
            rows["chips"] += f", on {self.hosts} hosts"
        if self.memory_bytes is not None:
            rows["memory per chip"] = (
                f"{'' if self.compiles else 'about '}{size(self.memory_bytes)} of "
                f"{size(self.hbm_bytes)} HBM ({self.memory_bytes / self.hbm_bytes:.0%})"
            )
        rows["weights per chip"] = size(self.weight_bytes)
        if self.cache_tokens:
            rows["cache per chip"] = f"{size(self.cache_bytes)}, for {self.cache_tokens:,} tokens"
            has_room = self.weight_bytes + (self.memory_bytes or self.hbm_bytes) <= self.hbm_bytes
            rows["following a run"] = (
                f"{'there is' if has_room else 'no'} room for a second checkpoint"
            )
        if self.is_estimate:
            outcome += " (an estimate from its config, since there is no TPU compiler here)"
        else:
            rows["compile time"] = f"{self.compile_seconds:.1f} s"
        if self.error:
            rows["the compiler"] = self.error
        details = (f"  {name:<17}{value}" for name, value in rows.items())
        return "\n".join([f"{self.model} on {self.topology} {outcome}", *details])


def size(count: int) -> str:
    for unit in "TGMK":
        if count >= _UNITS[unit]:
            return f"{count / _UNITS[unit]:.2f} {unit}iB"
    return f"{count} B"


def needed_bytes(refusal: str) -> int | None:
    """The memory that a refused program needs, from the only place that has it: the message."""
    for pattern in (
        # In spite of its name, this figure includes the arguments.
        rf"required for HLO temporaries \({_SIZE}\)",
        rf"Used {_SIZE} of [\d.]+[BKMGT] hbm",
    ):
        if match := re.search(pattern, refusal):
            return int(float(match["number"]) * _UNITS[match["unit"]])
    return None
