"""Whisper's log-mel spectrogram."""

import functools

import numpy as np

from predictor.audio import SAMPLE_RATE

WINDOW, HOP = 400, 160
FRAMES_PER_SECOND = SAMPLE_RATE // HOP
_FRAMES_AT_ONCE = 512
_DECADES_KEPT = 8
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels. Above, 27 mels are a factor of 6.4.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


def log_mel(samples: np.ndarray, bins: int, least_frames: int) -> np.ndarray:
    """[bin, frame]. Silence is added to a recording that has fewer than `least_frames`."""
    samples = np.pad(samples, (0, max(least_frames * HOP - len(samples), 0)))
    centred = np.pad(samples, WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(centred, WINDOW)[::HOP][:-1]
    taper = np.hanning(WINDOW + 1)[:-1].astype(np.float32)
    logs = np.empty((bins, len(frames)), np.float32)
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        some = slice(start, start + _FRAMES_AT_ONCE)
        power = np.abs(np.fft.rfft(frames[some] * taper)) ** 2
        # Not `@`: the threads of NumPy's BLAS would go on spinning while the model runs.
        logs[:, some] = np.log10(np.maximum(np.einsum("bi,fi->bf", _filters(bins), power), 1e-10))
    return (np.maximum(logs, logs.max() - _DECADES_KEPT) + 4) / 4


@functools.cache
def _filters(bins: int) -> np.ndarray:
    """[bin, frequency]: triangles of equal area, evenly spaced in mels."""
    mels = np.linspace(0, _KNEE_MELS + np.log(SAMPLE_RATE / 2 / _KNEE_HERTZ) / _LOG_STEP, bins + 2)
    above = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)
    hertz = np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    return np.array([np.interp(hertz, each, [0, 2 / np.ptp(each), 0]) for each in triangles], "f")
