"""Decodes a recording with FFmpeg's libraries, whatever its format and its sample rate."""

import io
import itertools

import av
import numpy as np

from heartbeat.errors import BadInputError, excerpt
from predictor.audio import SAMPLE_RATE

_OPTIONS = {
    # FFmpeg also knows playlists, which would have it open the files and addresses in them.
    "format_whitelist": "aac,aiff,au,caf,flac,matroska,mov,mp3,mpeg,nistsphere,ogg,w64,wav",
    "protocol_whitelist": "none",
}


def samples_of(content: bytes, most_seconds: float) -> np.ndarray:
    """The mean of the channels at `SAMPLE_RATE`. Raises BadInputError.

    Decoding stops at `most_seconds`, since a small file may hold a very long recording.
    """
    pieces, count = [], 0
    try:
        with av.open(io.BytesIO(content), "r", options=_OPTIONS, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise BadInputError("the file has no audio")
            resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
            # None asks the resampler for what it still holds.
            for frame in itertools.chain(file.decode(audio=0), [None]):
                for piece in resampler.resample(frame):
                    pieces.append(piece.to_ndarray().reshape(piece.samples, -1).mean(1))
                    count += piece.samples
                if count > most_seconds * SAMPLE_RATE:
                    raise BadInputError(f"the recording lasts over {most_seconds:,g} seconds")
    except BadInputError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = excerpt(getattr(error, "strerror", None) or error)
        raise BadInputError(
            f"the file cannot be read as WAV, FLAC, MP3, Ogg, MP4, WebM or the like: {reason}"
        ) from error
    if not count:
        raise BadInputError("the recording is empty")
    samples = np.concatenate(pieces)
    if not (np.abs(samples) < 1e6).all():
        raise BadInputError("the recording has samples that are huge, or are not numbers")
    return samples
