"""Recordings that espeak-ng speaks."""

import subprocess
import wave

from predictor.audio import SAMPLE_RATE
from predictor.audio.decoding import samples_of


def speak(text, path, voice="en-us"):
    """Writes a WAV file at Whisper's own rate. Gives the one that espeak-ng made, at its rate."""
    own = path.with_suffix(".22k.wav")
    subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", own, text], check=True, timeout=60)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples_of(own.read_bytes(), 600).clip(-1, 1) * 32767).astype("<i2").data)
    return own
