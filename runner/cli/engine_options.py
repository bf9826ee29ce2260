"""The flags that choose an engine."""

from absl import flags as absl_flags
from absl.flags import FlagValues

from predictor.engines.settings import DEVICES, ENGINES, MOST_REPLICAS, EngineSettings
from runner.cli.options import Definer


def define_engine_flags(flags: FlagValues) -> None:
    define = Definer(flags)
    define.choice("engine", "auto", list(ENGINES), "What runs the model.")
    define.choice("device", "auto", list(DEVICES), "Which of this machine's devices it runs on.")
    define.switch("xla", False, "Have the session engine compile the model with XLA.")
    define.text("tpu", "", "A Cloud TPU's name, a TPU worker's grpc:// address, or local.")
    absl_flags.DEFINE_bool(
        "is_cloud_tpu_node",
        None,
        "Look --tpu up in Google Cloud. By default a name is looked up and an address is not.",
        flag_values=flags,
    )
    define.text("tpu_zone", "", "The zone of the Cloud TPU.")
    define.text("gcp_project", "", "The project of the Cloud TPU.")
    define.text("worker_job", "", "The job of the TPU workers. By default the one with devices.")
    define.switch("infeed", True, "Loop on the TPU. --noinfeed launches each batch by itself.")
    define.count(
        "replicas",
        0,
        "Copies of the model. By default as many as the devices hold.",
        0,
        MOST_REPLICAS,
    )
    define.switch("compile_cache", True, "Keep pjrt's compiled programs for the next start.")


def engine_settings(flags: FlagValues) -> EngineSettings:
    return EngineSettings(
        name=flags.engine,
        xla=flags.xla,
        tpu=flags.tpu,
        is_cloud_tpu_node=flags.is_cloud_tpu_node,
        tpu_zone=flags.tpu_zone,
        gcp_project=flags.gcp_project,
        worker_job=flags.worker_job.removeprefix("/job:"),
        infeed=flags.infeed,
        compile_cache=flags.compile_cache,
        replicas=flags.replicas,
        device=flags.device,
    )
