"""Which models to serve, and which versions of each. No I/O."""

import dataclasses
import hashlib
import os
from collections.abc import Collection, Mapping
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from predictor import files
from predictor.checkpoints.choose import Policy
from runner.serve.errors import Code, RequestError
from runner.serve.settings import LogSettings, ModelSettings, ServeSettings, check_model_name

MOST_VERSIONS = 100
_MOST_MODELS = 1000
_TENSORFLOW = 1
# A config may hold a thousand models, so each lists its directory less often than a lone one.
_LEAST_POLL_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class VersionPolicy:
    """Which versions to load. The highest of them answers a request that names no version."""

    latest: int = 1
    specific: frozenset[int] | None = None
    """If set, these versions are loaded instead of the latest."""
    labels: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def admits(self, step: int) -> bool:
        return self.specific is None or step in self.specific


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    base_path: str
    version_policy: VersionPolicy = VersionPolicy()
    request_log: LogSettings | None = None
    is_from_flags: bool = dataclasses.field(default=False, compare=False)
    """Whether it is the one model of a server that was started without a config file."""


def settings_of(name: str, config: ModelConfig, server: ServeSettings) -> ModelSettings:
    """The flags' own model gets every flag. Others get the flags that do not describe a model."""
    if config.is_from_flags:
        labels = [target for target in server.targets if isinstance(target, str)]
        return ModelSettings(**vars(server), is_required=True, moving_labels=labels)
    # Pins that two models shared would be taken for each other's checkpoints.
    folder = f"{name}-{hashlib.sha256(os.fsencode(config.base_path)).hexdigest()[:8]}"
    own = dataclasses.replace(
        server,
        model_name=name,
        base_path=config.base_path,
        model_config_file="",
        output_dir=server.output_dir and os.path.join(server.output_dir, folder),
        model=dataclasses.replace(server.model, name=""),
        policy=Policy(),
        inference_graph="",
        warmup_file="",
        checkpoint_pattern="",
    )
    poll_interval = own.poll_interval or max(own.poll_seconds, _LEAST_POLL_SECONDS)
    own = dataclasses.replace(own, poll_interval=poll_interval)
    return ModelSettings(**vars(own), namespace=name, has_own_threads=True)


def models_of(config: Any) -> dict[str, ModelConfig]:
    """The models of a ModelServerConfig, by name. Raises BadInputError or RequestError."""
    if not config.HasField("model_config_list"):
        raise RequestError("the config has no model_config_list", Code.FAILED_PRECONDITION)
    if len(config.model_config_list.config) > _MOST_MODELS:
        raise BadInputError(f"the config has more than {_MOST_MODELS} models")
    models: dict[str, ModelConfig] = {}
    for each in config.model_config_list.config:
        try:
            check_model_name(each.name, "its name")
            if each.name in models:
                raise BadInputError("it is named twice")
            models[each.name] = _model_of(each)
        except BadInputError as error:
            raise BadInputError(f"model '{excerpt(each.name, 60)}': {error}") from None
    return models


def _model_of(given: Any) -> ModelConfig:
    platform = given.model_platform.lower()
    if platform not in ("", "tensorflow") or given.model_type not in (0, _TENSORFLOW):
        raise BadInputError(f"its platform is '{excerpt(platform, 40)}'; only tensorflow is served")
    if platform and given.model_type:
        raise BadInputError("it has both model_platform and model_type")
    if not given.base_path.isprintable() or (
        files.is_local(given.base_path) and not os.path.isabs(given.base_path)
    ):
        raise BadInputError(f"its base_path '{excerpt(given.base_path)}' is not an absolute path")
    policy, labels = given.model_version_policy, dict(given.version_labels)
    versions = VersionPolicy(policy.latest.num_versions or 1, None, labels)
    if policy.HasField("all"):
        versions = VersionPolicy(MOST_VERSIONS, None, labels)
    elif policy.HasField("specific"):
        versions = VersionPolicy(0, frozenset(policy.specific.versions), labels)
        if not versions.specific or min(versions.specific) < 0:
            raise BadInputError("its specific policy needs versions, of 0 or more")
    if max(versions.latest, len(versions.specific or ())) > MOST_VERSIONS:
        raise BadInputError(f"it asks for more than {MOST_VERSIONS} versions")
    logging, request_log = given.logging_config, None
    if rate := logging.sampling_config.sampling_rate:
        if not logging.log_collector_config.filename_prefix:
            raise BadInputError("its logging_config needs a filename_prefix")
        request_log = LogSettings(logging.log_collector_config.filename_prefix, rate)
    return ModelConfig(files.absolute(given.base_path), versions, request_log)


def check_labels(
    name: str,
    labels: Mapping[str, int],
    before: Mapping[str, int],
    loaded: Collection[int],
    allows_unavailable: bool,
) -> None:
    """Refuses a label for a version that is not among those `loaded` under the new config."""
    for label, step in sorted(labels.items()):
        is_moved = before.get(label, step) != step
        if step not in loaded and (is_moved or not allows_unavailable):
            advice = "" if is_moved else " (--allow_version_labels_for_unavailable_models)"
            raise RequestError(
                f"model '{name}': label '{excerpt(label, 60)}' names version {step}, "
                f"which is not available{advice}",
                Code.FAILED_PRECONDITION,
            )
