"""Says whether Lingvo is installed, and makes its op libraries load below glibc 2.38.

The wheel binds three symbols to versions that older systems lack, and needs none of them. When the
system loader refuses a library, a copy without those bindings is loaded from the user's cache.
"""

import hashlib
import importlib
import importlib.util
import io
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from heartbeat.errors import BadInputError
from predictor import cache

_TOO_NEW = ("GLIBC_2.38", "GLIBCXX_3.4.32", "CXXABI_1.3.15")
# C23's strtol differs only in accepting "0b" prefixes.
_C23_PREFIX = "__isoc23_"
# One is never called, and the other only on the way to an abort.
_OPTIONAL = ("_ZSt21ios_base_library_initv", "__cxa_call_terminate")
_OP_PACKAGES = ("lingvo.core.ops", "lingvo.tasks.car.ops")

_VER_FLG_WEAK = 2
_VER_NDX_GLOBAL = 1
_STB_WEAK = 2


def is_installed() -> bool:
    """Lingvo is a dependency only on Python 3.10 and 3.11. This does not import it."""
    return importlib.util.find_spec("lingvo") is not None


def missing(subject: str) -> BadInputError:
    return BadInputError(
        f"{subject} needs Lingvo, which is not installed; install this project on Python 3.11, "
        "where Lingvo comes with it, or try: pip install lingvo==0.14.2"
    )


def require(subject: str) -> None:
    if not is_installed():
        raise missing(subject)


def relax(library: bytes) -> bytes:
    """A 64-bit little-endian ELF library, less its need for the too-new symbol versions."""
    from elftools.elf.elffile import ELFFile

    elf: Any = ELFFile(io.BytesIO(library))
    needs, versions, symbols = (
        elf.get_section_by_name(name) for name in (".gnu.version_r", ".gnu.version", ".dynsym")
    )
    patched = bytearray(library)

    too_new = set()
    need_at = needs["sh_offset"]
    for need, entries in needs.iter_versions():
        entry_at = need_at + need["vn_aux"]
        for entry in entries:
            if entry.name in _TOO_NEW:
                too_new.add(entry["vna_other"])
                struct.pack_into("<H", patched, entry_at + 4, entry["vna_flags"] | _VER_FLG_WEAK)
            entry_at += entry["vna_next"]
        need_at += need["vn_next"]

    for index, (version,) in enumerate(struct.iter_unpack("<H", versions.data())):
        if version not in too_new:
            continue
        symbol = symbols.get_symbol(index)
        symbol_at = symbols["sh_offset"] + index * symbols["sh_entsize"]
        struct.pack_into("<H", patched, versions["sh_offset"] + 2 * index, _VER_NDX_GLOBAL)
        if symbol.name.startswith(_C23_PREFIX):
            # The plain name is the tail of the prefixed one.
            struct.pack_into("<I", patched, symbol_at, symbol["st_name"] + len(_C23_PREFIX))
        elif symbol.name in _OPTIONAL:
            patched[symbol_at + 4] = _STB_WEAK << 4 | patched[symbol_at + 4] & 0xF
        else:
            raise ImportError(f"Lingvo's ops need {symbol.name}, and so glibc 2.38 or later")
    return bytes(patched)


def relaxed_copy(path: str) -> Path:
    """The cached, relaxed copy of the library at `path`."""
    library = Path(path).read_bytes()
    digest = hashlib.sha256(library).hexdigest()[:32]
    copy = cache.cache_dir("ops-v1") / f"{digest}-{Path(path).name}"
    if not copy.exists() or copy.stat().st_size != len(library):
        cache.store(copy, relax(library))
    return copy


def with_fallback(load: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wraps `load_op_library`, to try the relaxed copy if a too-new version is what stopped it."""

    def load_op_library(library_filename: str) -> Any:
        try:
            return load(library_filename)
        except Exception as error:
            # The loader's message is all there is to go by.
            if not any(version in str(error) for version in _TOO_NEW):
                raise
        return load(str(relaxed_copy(library_filename)))

    return load_op_library


class _BeforeOpsImport:
    """An import hook that finds nothing: it only wraps the loader just before its first use."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in _OP_PACKAGES:
            compat: Any = importlib.import_module("lingvo.compat")
            if compat.load_op_library.__module__ != __name__:
                compat.load_op_library = with_fallback(compat.load_op_library)


def install() -> None:
    """Arranges for the fallback, without importing Lingvo or TensorFlow."""
    if not any(isinstance(finder, _BeforeOpsImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _BeforeOpsImport())
