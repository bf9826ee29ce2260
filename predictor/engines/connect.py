"""Opens the devices of an engine that has been chosen."""

from typing import TYPE_CHECKING

from predictor.engines.choose import Engine

if TYPE_CHECKING:
    from predictor.engines.device import Device


def connect(engine: Engine) -> "Device":
    """On a TPU, this ends whatever ran there before."""
    # Each engine is imported only when it is chosen, since each brings a framework with it.
    if engine.settings.name == "session":
        from predictor.engines.session import SessionDevice

        return SessionDevice(engine)
    if engine.settings.name == "pjrt":
        from predictor.engines.pjrt.device import PjrtDevice

        return PjrtDevice(engine)
    from predictor.engines.tpu.executor import TpuDevice

    return TpuDevice(engine)
