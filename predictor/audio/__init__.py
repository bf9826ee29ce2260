"""From the bytes of a recording to the spectrogram that a speech model reads."""

SAMPLE_RATE = 16000
