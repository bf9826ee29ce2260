"""What the benchmarks share. Each is a module whose `measure()` yields Results."""

import dataclasses
import platform
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Result:
    """Samples of one measure, for the product and for a peer, taken in the same run."""

    work: str
    peer: str
    unit: str
    ours: Sequence[float]
    theirs: Sequence[float]
    higher_is_better: bool = False
    peak_mb: tuple[float, float] | None = None
    """Peak resident memory: ours, then the peer's."""

    @property
    def gain(self) -> float:
        """How many times better our median is."""
        ratio = statistics.median(self.ours) / statistics.median(self.theirs)
        return ratio if self.higher_is_better else 1 / ratio

    def row(self) -> str:
        memory = "{:.0f} / {:.0f}".format(*self.peak_mb) if self.peak_mb else ""
        ours, theirs = (_spread(samples, self.unit) for samples in (self.ours, self.theirs))
        return f"| {self.work} | {self.peer} | {ours} | {theirs} | {self.gain:.2f}x | {memory} |"


HEADER = (
    "| Work | Peer | Ours | The peer's | Gain | Peak MB, ours / the peer's |\n"
    "|---|---|---|---|---|---|"
)


def _spread(samples: Sequence[float], unit: str) -> str:
    low, middle, high = (
        f"{value:,.0f}" if value >= 100 else f"{value:.4g}"
        for value in (min(samples), statistics.median(samples), max(samples))
    )
    return f"{middle} {unit} ({low} to {high})"


def processor() -> str:
    """A virtual machine may hide its model's name, so the family and the widest units follow."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    fields = {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
    units = {"avx2", "avx512f", "avx512_bf16", "amx_bf16"} & set(fields.get("flags", "").split())
    name, family = fields.get("model name", platform.machine()), fields.get("cpu family", "unknown")
    return f"{name} (family {family}; {', '.join(sorted(units))})"


def peak_mb(pid: int | str = "self") -> float:
    """Peak resident memory. `getrusage` would count that of the parent too."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def interleaved(rounds: int, *contenders: Callable[[], T]) -> list[list[T]]:
    """Each contender's samples. They take turns, and going first rotates, to cancel drift."""
    samples: list[list[T]] = [[] for _ in contenders]
    for round_number in range(rounds):
        for turn in range(len(contenders)):
            index = (round_number + turn) % len(contenders)
            samples[index].append(contenders[index]())
    return samples
