"""What a directory's scores were made with, so that no others are mixed in with them.

`params.txt` has the params, as Lingvo's decoder also writes them. `inputs.json` adds a digest of
the data that each param names, of the model's own code, and of the user's modules and files that
a scorer function read.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from heartbeat.errors import BadCheckpointError, BadInputError, UnscorableError
from predictor import files
from predictor.checkpoints.find import Finder
from predictor.checkpoints.layouts import BASE, Checkpoint, Layout, Run
from predictor.checkpoints.scores import Score
from predictor.models import params_text
from runner.decode.data_files import DataFiles, base_names, digest_of, sampled_digest

PARAMS_FILE = "params.txt"
INPUTS_FILE = "inputs.json"
FORMAT = 2
IMPORTS = "scorer.imports."
"""In a scorer's params, this prefix and a module's name are the key of that module's digest."""

OPTION = "scorer.option."
"""The prefix of a param that is recorded only when it is used, so that its absence is a value."""

CODE = "code."
"""A prefix like IMPORTS, for the digest of the model's own code in a module."""

Modules = Mapping[str, Mapping[str, str]]
"""The `path` and `digest` of each module, by its name. A data file's name is its path."""

_FILES_NAMED_AT_MOST = 8
_IMPORTS_LINE = re.compile(rf"^{re.escape(IMPORTS)}(\S+) : (\w+)\n", re.M)
_CODE_LINE = re.compile(rf"^({re.escape(CODE)}\S+) : (\w+)\n", re.M)
_LOG_DIR = re.compile(r"^cluster\.logdir : '(.*)'$", re.M)


@dataclasses.dataclass(frozen=True)
class StoredInputs:
    version: int = FORMAT
    digests: Mapping[str, str] = dataclasses.field(default_factory=dict)
    modules: Modules = dataclasses.field(default_factory=dict)


class Provenance:
    """The params of a decode, the data that they name, and the modules that its scorer imports."""

    def __init__(self, text: str) -> None:
        self._present_modules = dict(_IMPORTS_LINE.findall(text))
        self.text = _CODE_LINE.sub("", _IMPORTS_LINE.sub("", text))
        self._code = dict(_CODE_LINE.findall(text))
        self._params = params_text.parse(self.text)
        self._log_dir = next(iter(_LOG_DIR.findall(text)), "")
        self._files = {
            key: DataFiles(key, value, self._log_dir)
            for key, value in self._params.items()
            if not key.startswith(OPTION)
        }
        self._data = {key: digest for key in self._files if (digest := self._read_data(key))}
        self._modules: Modules = {}

    @functools.cached_property
    def digest(self) -> str:
        listed = sorted((self._params | self._data).items())
        return hashlib.sha256(repr(listed).encode(errors="replace")).hexdigest()[:16]

    @property
    def inputs_text(self) -> str:
        return _inputs_text(self._data | self._code, self._modules)

    def differences(self, directory: str) -> str | None:
        """How this differs from what the scores in `directory` were made with, if that is known.

        If nothing differs, this takes over what the directory knows of modules and of data that is
        absent for now, so that a later change to those is still seen.
        """
        if (before := stored_params(directory)) is None:
            return None
        stored = stored_inputs(directory)
        was, now = (each.get("scorer", "the task itself") for each in (before, self._params))
        if was != now:
            return (
                f"the scorer was {was} and is {now}, for which --dataset can name a new directory"
            )
        unset = {key: "not set" for key in (*before, *self._params) if key.startswith(OPTION)}
        before, present = unset | before, unset | self._params
        changed = params_text.changed(before, present)
        keys = [k for k in changed if k in unset or not self._has_only_moved(k, before[k], stored)]
        found = [params_text.describe(keys, before, present)] if keys else []
        found += [
            self._changed_data(key)
            for key in self._data
            if key in stored.digests and key not in changed and not self._is_as_stored(key, stored)
        ]
        found += [
            f"the module {name}, which the scorer imports, has changed"
            for name, module in stored.modules.items()
            if self._present_modules.get(name, module["digest"]) != module["digest"]
        ]
        found += [
            f"the model's code in the module {key.removeprefix(CODE)} has changed"
            for key, digest in self._code.items()
            if stored.digests.get(key, digest) != digest
        ]
        found += _changed_files(stored.modules)
        if found:
            return "; ".join(found)
        self._modules = stored.modules
        if stored.version == FORMAT:
            self._data = {k: v for k, v in stored.digests.items() if k in self._files} | self._data
        return None

    def confirm(self, directory: str, modules: Modules | None = None) -> None:
        """Checks that a new score can be compared with the others, before it is published.

        `modules` are those that the scorer imported for it. New ones are recorded in `directory`.
        Raises UnscorableError if the data or a module has changed since the job began.
        """
        modules = modules or {}
        # Data that is wholly gone cannot have given the score: the task read it earlier.
        found = [
            self._changed_data(key)
            for key, digest in self._data.items()
            if self._read_data(key) not in (digest, None)
        ]
        found += [
            f"the module {name} in {module['path']}, which the scorer imports, has changed"
            for name, module in modules.items()
            if name != module["path"]
            and self._modules.get(name, module)["digest"] != module["digest"]
        ]
        found += _changed_files(self._modules, modules)
        if found:
            raise UnscorableError(
                f"{'; '.join(found)}, so a new score would not be comparable with those in "
                f"{directory}. Undo the change, or start again with another --output_dir or with "
                "--rescore"
            )
        if (known := {**self._modules, **modules}) != self._modules:
            path = os.path.join(directory, INPUTS_FILE)
            files.write_atomically(path, _inputs_text(self._data | self._code, known))
            self._modules = known

    def _read_data(self, key: str) -> str | None:
        with files.reading(f"the data of {key}"):
            return self._files[key].digest()

    def _changed_data(self, key: str) -> str:
        return f"the data in {self._params[key]}, which {key} names, has changed"

    def _is_as_stored(self, key: str, stored: StoredInputs) -> bool:
        now = sampled_digest(self._params[key]) if stored.version == 1 else self._data[key]
        return now == stored.digests[key]

    def _has_only_moved(self, key: str, before: str, stored: StoredInputs) -> bool:
        if key not in self._data:
            # A directory that is not an input's has no digest, and is compared as version 1 did.
            now = sampled_digest(self._params[key])
            if now is None:
                return False
            then = (stored.version == 1 and stored.digests.get(key)) or sampled_digest(before)
        elif key in stored.digests:
            return self._is_as_stored(key, stored)
        else:
            now, then = self._data[key], DataFiles(key, before, self._log_dir).digest()
        # If the old files are gone and were never described, their names are all there is.
        return now == then if then else base_names(before) == base_names(self._params[key])


def _changed_files(recorded: Modules, reported: Modules | None = None) -> list[str]:
    """Compares a scorer's data files with what it has `reported`, or else with the disk."""
    found = []
    for path, before in recorded.items():
        if path == before["path"]:
            now = (reported or {}).get(path) or described_files([path]).get(path, before)
            if now["digest"] != before["digest"]:
                found.append(f"the file {path}, which the scorer reads, has changed")
    return found[:_FILES_NAMED_AT_MOST]


def described_files(paths: Iterable[str]) -> Modules:
    """What is recorded of a scorer's local data files. One that is gone is left out."""
    found = {}
    for path in paths:
        with files.reading(path), contextlib.suppress(FileNotFoundError):
            found[path] = {"path": path, "digest": digest_of([path]) or ""}
    return found


def code_lines(digests: Mapping[str, str]) -> str:
    """Lines for a scorer's params that record the digest of the model's code in each module."""
    return params_text.written({CODE + module: digest for module, digest in digests.items()})


def option_lines(options: Mapping[str, object]) -> str:
    """Lines for a scorer's params that record those of its options that are not None or empty."""
    used = {name: value for name, value in options.items() if value not in (None, "")}
    return params_text.written({OPTION + name: ascii(value) for name, value in used.items()})


def stored_params(directory: str) -> dict[str, str] | None:
    """The params that `directory` was scored with, or None if it does not say."""
    text = _read(directory, PARAMS_FILE)
    return None if text is None else params_text.parse(text)


def stored_inputs(directory: str) -> StoredInputs:
    """The content of `inputs.json`. Lingvo's decoder writes none, and then this is empty."""
    try:
        stored = json.loads(_read(directory, INPUTS_FILE) or "")
        version, digests = int(stored["version"]), dict(stored["digests"])
        modules = {
            name: {"path": str(module["path"]), "digest": str(module["digest"])}
            for name, module in dict(stored.get("modules", {})).items()
        }
    except (ValueError, KeyError, TypeError):
        return StoredInputs()
    if version > FORMAT:
        raise BadInputError(f"{directory}/{INPUTS_FILE} has a newer format; upgrade tpu-decoder")
    return StoredInputs(version, digests, modules)


def _inputs_text(digests: Mapping[str, str], modules: Modules) -> str:
    return json.dumps({"version": FORMAT, "digests": digests, "modules": modules}, indent=1) + "\n"


def _read(directory: str, name: str) -> str | None:
    path = os.path.join(directory, name)
    return files.read_bytes(path).decode("utf-8-sig", "replace") if files.exists(path) else None


def other_run(
    run: Run,
    layout: Layout,
    found: Sequence[Checkpoint],
    scores: Mapping[int, Score],
    scored_at: Iterable[str],
) -> str | None:
    """The directory of the run that `scores` are of, if that is not `run`, moved or copied.

    `scored_at` are the prefixes that the scored checkpoints had.
    """
    homes = sorted({os.path.dirname(prefix) for prefix in scored_at if prefix != BASE.prefix})
    if not homes or any(_is_same(home, run.train_dir) for home in homes):
        return None
    shared = [(c, scores[c.step].fingerprint) for c in found if c.step in scores]
    alike = [same for each in shared if (same := _has_fingerprint(layout, *each)) is not None]
    if alike:
        return None if all(alike) else homes[0]
    # With no weights to compare, it may have moved only if it is no longer where it was.
    for home in homes:
        if there := {each.name: each for each in Finder(home, None, layout).scan()}:
            twins = [
                _has_fingerprint(layout, c, _fingerprint(layout, there[c.name]))
                for c in found
                if c.name in there
            ]
            return None if any(twins) and False not in twins else home
    return None


def _is_same(one: str, other: str) -> bool:
    return one == other or os.path.realpath(one) == os.path.realpath(other)


def _fingerprint(layout: Layout, checkpoint: Checkpoint) -> str | None:
    try:
        return layout.fingerprint(checkpoint)
    except BadCheckpointError:
        return None


def _has_fingerprint(layout: Layout, checkpoint: Checkpoint, wanted: str | None) -> bool | None:
    """None if no fingerprint is `wanted`, or if the checkpoint cannot be read."""
    try:
        return layout.matches(checkpoint, wanted) if wanted else None
    except BadCheckpointError:
        return None
