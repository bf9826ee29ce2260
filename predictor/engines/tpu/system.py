"""Finds a TPU, initialises it and reads its topology."""

import dataclasses
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.errors import BadInputError, DeviceLostError, excerpt
from predictor import files, sessions
from predictor.engines.settings import EngineSettings
from predictor.errors import lost_errors

# Initialising a large slice takes minutes. A worker that is merely absent is found out sooner.
_INITIALISE_SECONDS = 1200.0
_ANSWER_SECONDS = 30.0


@dataclasses.dataclass(frozen=True)
class Workers:
    master: str
    """Empty for this process."""
    cluster: Any = None
    """A ClusterDef, for workers that do not know of each other."""

    def config(self) -> tf1.ConfigProto:
        config = tf1.ConfigProto(allow_soft_placement=True, cluster_def=self.cluster)
        # As in Lingvo's GShard decoder: folding constants on the host only delays the compiler.
        config.graph_options.optimizer_options.opt_level = tf1.OptimizerOptions.L0
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        return config


def find(settings: EngineSettings) -> Workers:
    """Only a Cloud TPU's name makes this ask anything of Google Cloud."""
    tpu = settings.tpu
    if tpu in ("", "local"):
        return Workers("")
    if not tpu.startswith("grpc://") and (
        settings.is_cloud_tpu_node is False or not tpu.replace("-", "").replace("_", "").isalnum()
    ):
        raise BadInputError(
            f"--tpu must be a Cloud TPU's name, grpc://HOST:PORT or local, not '{excerpt(tpu)}'"
        )
    if tpu.startswith("grpc://") and "," not in tpu and not settings.is_cloud_tpu_node:
        return Workers(tpu)
    job = settings.worker_job or "worker"
    if tpu.startswith("grpc://"):
        addresses = [address.strip().removeprefix("grpc://") for address in tpu.split(",")]
        cluster = tf.train.ClusterSpec({job: addresses})
        return Workers(f"grpc://{addresses[0]}", cluster.as_cluster_def())
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
            tpu, settings.tpu_zone or None, settings.gcp_project or None, job
        )
        return Workers(resolver.master(), resolver.cluster_spec().as_cluster_def())
    except Exception as error:
        # Google's client libraries share no base class.
        cause = excerpt(error)
        if "Missing runtime dependency" in cause:
            cause = "run: pip install google-api-python-client oauth2client"
        raise BadInputError(f"cannot look up the Cloud TPU '{tpu}': {cause}") from error


def job_with(device_type: str, workers: Workers, wanted: str) -> str | None:
    """The job, `wanted` if that is given, that has a device of this type."""
    with tf.Graph().as_default() as graph:
        answer = tf.constant(0)
    settings = sessions.SessionSettings(workers.master, _ANSWER_SECONDS)
    session = sessions.open_session(graph, settings, workers.config())
    try:
        # Listing devices holds the interpreter lock, so first see that the worker answers.
        session.run(answer)
        devices = [tf.DeviceSpec.from_string(device.name) for device in session.list_devices()]
    except tf.errors.DeadlineExceededError as error:
        raise DeviceLostError(f"{workers.master} does not answer") from error
    finally:
        sessions.close_session(session)
    jobs = sorted({device.job for device in devices})
    if wanted and wanted not in jobs:
        raise BadInputError(f"there is no job '{wanted}'; --worker_job can be: {', '.join(jobs)}")
    having = {device.job for device in devices if device.device_type == device_type}
    return next((job for job in ([wanted] if wanted else jobs) if job in having), None)


def initialise(workers: Workers, wanted_job: str) -> tuple[bytes, str]:
    """The TPU's serialized topology and its job. This ends any other program on that TPU."""
    job = job_with("TPU_SYSTEM", workers, wanted_job)
    if job is None:
        raise BadInputError(
            f"{workers.master or 'the TensorFlow in this process'} has no TPU. On a TPU VM use "
            "--engine=pjrt, or start a tensorflow-tpu worker and pass its grpc:// address as "
            "--tpu. To run the TPU program without a TPU, use --engine=tpu_on_cpu"
        )
    with tf.Graph().as_default() as graph:
        topology = tf1.tpu.initialize_system(job=job)
    settings = sessions.SessionSettings(workers.master, _INITIALISE_SECONDS)
    session = sessions.open_session(graph, settings, workers.config())
    try:
        return session.run(topology), job
    except lost_errors():
        raise
    except tf.errors.OpError as error:
        cause = excerpt(files.reason(error))
        raise DeviceLostError(f"the TPU could not be initialised: {cause}") from error
    finally:
        sessions.close_session(session)
