"""Video over RTSP and HTTP: live, or a recording, of which no frame is dropped."""

import errno
import os
import time
from collections.abc import Generator
from contextlib import ExitStack
from functools import partial
from typing import Any

import av
import certifi

from dab_mm.compat.pyav import LENIENT_METADATA
from dab_mm.data import live, urls, video
from dab_mm.data.frames import Footage, Frame, Frames
from dab_mm.data.video_decoder import Decoded, VideoDecoder
from dab_mm.errors import InputError

# None of the protocols reads a local file, whatever a playlist or a server asks for.
_HTTP = dict(
    protocol_whitelist="http,https,tcp,tls,crypto,httpproxy",
    reconnect="1",  # a server hangs up on a download that waits for a slow model
    reconnect_delay_max="1",
)
_RTSP = dict(
    protocol_whitelist="tcp,tls,udp,rtp",
    rtsp_flags="prefer_tcp",  # UDP loses packets, and firewalls block it
    allowed_media_types="video",
)
_OPTIONS = dict(http=_HTTP, https=_HTTP, rtsp=_RTSP, rtsps=_RTSP)
_SECONDS_TO_PROBE = 2  # by default FFmpeg waits up to 90 for the sound that a header promises
_IO_ERROR = "the host is unknown, or it hung up, or its certificate is not trusted"


def open_stream(url: str) -> Footage:
    source = urls.without_secrets(url)
    stream = live.opened_in_time(partial(_open, url, source), source)
    frame_rate = video.stated_rate(stream) if _has_timestamps(stream) else None
    if _is_live(stream):
        return Footage(urls.host_name(url), _live_frames(stream, source), frame_rate, is_live=True)
    file = urls.file_name(url)
    name = file.stem if file and video.is_named_as_video(file) else urls.host_name(url)
    frames = live.each_in_time(_recorded_frames(stream, source), source)
    return Footage(name, frames, frame_rate, stream.frames or None)


def _open(url: str, source: str) -> Any:
    """The video stream, whose container the caller must close."""
    scheme = urls.scheme_of(url)
    if scheme not in _OPTIONS or not url[len(scheme) :].startswith("://"):
        raise InputError(f"{source}: a stream's URL must start with {'://, '.join(_OPTIONS)}://")
    url = scheme + url[len(scheme) :]
    authorities = os.environ.get("SSL_CERT_FILE") or certifi.where()
    options = dict(_OPTIONS[scheme], tls_verify="1", ca_file=authorities)
    options["analyzeduration"] = str(_SECONDS_TO_PROBE * av.time_base)
    stream = _connect(url, options, source)
    if _is_mp4(stream) and _has_size(stream.container) and stream.codec_context.format is None:
        # Its index is at its end, and the server can't go back. FFmpeg can keep a temporary copy.
        stream.container.close()
        options["protocol_whitelist"] += ",cache"
        stream = _connect(f"cache:{url}", dict(options, read_ahead_limit="-1"), source)
    return stream


def _connect(url: str, options: dict[str, str], source: str) -> Any:
    # It only ends a thread that has been given up on. Some formats would take it for their end.
    timeout = 2 * live.TIMEOUT_SECONDS
    try:
        file = av.open(url, "r", container_options=options, timeout=timeout, **LENIENT_METADATA)
    except av.FFmpegError as error:  # its text holds the whole URL
        cause = _IO_ERROR if error.errno == errno.EIO else error.strerror
        raise InputError(f"{source}: can't be opened: {cause}") from None
    with ExitStack() as on_error:
        on_error.enter_context(file)
        stream = video.video_stream(file, source)
        on_error.pop_all()
    return stream


def _is_live(stream: Any) -> bool:
    """A recording is one whose server states its size, or whose header states its length."""
    file = stream.container
    if file.format.name in ("rtsp", "mpjpeg"):
        return True
    # The duration of a live MP4 is that of its first fragment.
    has_length = stream.frames if _is_mp4(stream) else file.duration
    return not (_has_size(file) or has_length)


def _has_size(file: Any) -> bool:
    return file.format.name != "hls" and (file.size or 0) > 0  # a playlist's own size is no clue


def _is_mp4(stream: Any) -> bool:
    return "mp4" in stream.container.format.name


def _has_timestamps(stream: Any) -> bool:
    """FFmpeg makes up a rate of 25 for Motion JPEG and raw streams."""
    kind = stream.container.format
    is_raw = kind.flags & av.format.Flags.no_timestamps.value
    return not (is_raw or kind.name in ("mpjpeg", "jpeg_pipe"))


def _recorded_frames(stream: Any, source: str) -> Frames:
    with stream.container:
        yield from video.frames_of(stream, source)


def _live_frames(stream: Any, source: str) -> Frames:
    """Every frame must be decoded, but only those that are taken are converted."""
    pixels_of = video.converter(stream, source)
    for number, seconds, frame in live.keeping_up(_arrivals(stream, source), source):
        yield Frame(number, pixels_of(frame), seconds)


def _arrivals(stream: Any, source: str) -> Generator[Decoded, None, None]:
    """Damage is no fault here: it is usual at the start, and lost frames count as dropped."""
    decoder, has_timestamps = VideoDecoder(stream), _has_timestamps(stream)
    elapsed, decoded = live.stopwatch(), None
    with stream.container as file:
        for decoded in decoder.frames():
            if file.format.name == "hls":  # seconds of it come at once, and must be played
                time.sleep(max(decoded.seconds - elapsed(), 0))
            yield decoded if has_timestamps else decoded._replace(seconds=elapsed())
    if decoder.read_error:
        raise InputError(f"{source}: the stream broke off: {decoder.read_error}")
    if decoded is None:
        raise InputError(f"{source}: the stream ended before its first frame")
