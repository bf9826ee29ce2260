"""The names of TPU slices."""

import dataclasses
import math
import re

from heartbeat.errors import BadInputError, excerpt

_AXES = {"v4": 3, "v5e": 2, "v5p": 3, "v6e": 2}
# What a program may use of a chip, in GiB.
_HBM = {"v4": 30.75, "v5e": 15.75, "v5p": 95.0, "v6e": 31.25}
_ALIASES = {"v5litepod": "v5e"}
_NAME = re.compile(r"(?P<generation>[a-z0-9]+)(:(?P<mesh>\d{1,3}(x\d{1,3})*)|-(?P<size>\d{1,4}))")
_MOST_CHIPS = 8960


@dataclasses.dataclass(frozen=True)
class Topology:
    generation: str
    mesh: tuple[int, ...]
    """The chips along each axis."""

    @property
    def name(self) -> str:
        return f"{self.generation}:{'x'.join(map(str, self.mesh))}"

    @property
    def chips(self) -> int:
        return math.prod(self.mesh)

    @property
    def hosts(self) -> int:
        """A host has four chips, but that of a small v5e or v6e slice has up to eight."""
        return 1 if self.chips <= (8 if _AXES[self.generation] == 2 else 4) else self.chips // 4

    @property
    def hbm_bytes(self) -> int:
        return int(_HBM[self.generation] * 2**30)


def parse(text: str) -> Topology:
    """Reads `v5e:2x2`, or Google Cloud's accelerator type, such as `v5litepod-4`."""
    match = _NAME.fullmatch(text.strip().lower())
    generation = _ALIASES.get(match["generation"], match["generation"]) if match else ""
    if not match or generation not in _AXES:
        raise BadInputError(
            f"unknown TPU topology '{excerpt(text, 40)}'; name one of {', '.join(_AXES)} "
            "and its chips, as in v5e:2x2 or v4:2x2x1"
        )
    axes = _AXES[generation]
    if match["size"]:
        mesh = _mesh_of(text, int(match["size"]), axes)
    else:
        mesh = tuple(map(int, match["mesh"].split("x")))
        mesh += (1,) * (axes - len(mesh))
    if len(mesh) > axes or any(n < 1 or (n > 1 and n % 2) for n in mesh):
        raise BadInputError(
            f"there is no slice {text}: a {generation} has {axes} axes, each of 1 or an even "
            "number of chips"
        )
    if math.prod(mesh) > _MOST_CHIPS:
        raise BadInputError(f"there is no slice as large as {text}")
    return Topology(generation, mesh)


def _mesh_of(text: str, size: int, axes: int) -> tuple[int, ...]:
    # The generations with three axes are sold by the core, and have two on a chip.
    chips = size // 2 if axes == 3 else size
    if chips < 1 or size & (size - 1):
        raise BadInputError(f"{text} has no one shape; give its chips, as in v5p:4x4x12")
    mesh = [1] * axes
    for doubling in range(chips.bit_length() - 1):
        mesh[doubling % axes] *= 2
    return tuple(sorted(mesh, key=lambda n: (n == 1, n)))
