"""Video over RTSP and HTTP: live, or a recording, of which no frame is dropped."""

import errno
import os
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Any

import certifi

from dab_mm.compat.pyav import av, lenient_metadata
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
    with ExitStack() as on_error:
        file = on_error.enter_context(live.opened_in_time(partial(_connect, url), source))
        stream = video.video_stream(file, source)
        on_error.pop_all()  # from here on, whatever reads the frames closes it
    frame_rate = video.stated_rate(stream) if _has_timestamps(stream) else None
    if _is_live(stream):
        return Footage(urls.host_name(url), _live_frames(stream, source), frame_rate, is_live=True)
    path, length = urls.file_name(url), stream.frames or None
    name = path.stem if path and video.is_named_as_video(path) else urls.host_name(url)
    if _is_mp4(stream) and stream.codec_context.format is None:
        # No frame was seen: the index is at the file's end, and the server can't go back from it.
        file.close()
        return Footage(name, _copied_frames(_download(url), source), frame_rate, length)
    frames = live.each_in_time(_recorded_frames(stream, source), source)
    return Footage(name, frames, frame_rate, length)


def _connect(url: str, format: str | None = None, **more_options: str) -> Any:
    scheme, source = urls.scheme_of(url), urls.without_secrets(url)
    if scheme not in _OPTIONS or not url[len(scheme) :].startswith("://"):
        raise InputError(f"{source}: a stream's URL must start with {'://, '.join(_OPTIONS)}://")
    options = dict(
        _OPTIONS[scheme],
        tls_verify="1",
        ca_file=os.environ.get("SSL_CERT_FILE") or certifi.where(),
        analyzeduration=str(_SECONDS_TO_PROBE * av.time_base),
        **more_options,
    )
    # It only ends a thread that has been given up on. Some formats would take it for their end.
    timeout = 2 * live.TIMEOUT_SECONDS
    url = scheme + url[len(scheme) :]
    try:
        return av.open(
            url, "r", format, container_options=options, timeout=timeout, **lenient_metadata()
        )
    except av.FFmpegError as error:  # its text holds the whole URL
        cause = _IO_ERROR if error.errno == errno.EIO else error.strerror
        raise InputError(f"{source}: can't be opened: {cause}") from None


def _download(url: str) -> IO[bytes]:
    """A temporary file, which is deleted when it is closed."""
    source = urls.without_secrets(url)

    def blocks() -> Iterator[bytes]:
        try:
            with _connect(url, "data", raw_packet_size=str(2**16)) as file:
                yield from map(bytes, file.demux())
        except av.FFmpegError as error:
            raise InputError(f"{source}: the download broke off: {error.strerror}") from None

    copy = TemporaryFile()  # noqa: SIM115
    copy.writelines(live.each_in_time(blocks(), source))
    copy.seek(0)
    return copy


def _copied_frames(copy: IO[bytes], source: str) -> Frames:
    with copy, video.open_contained(copy) as file:
        yield from video.frames_of(video.video_stream(file, source), source)


def _is_live(stream: Any) -> bool:
    """A recording is one whose server states its size, or whose header states its length."""
    file = stream.container
    if file.format.name in ("rtsp", "mpjpeg"):
        return True
    has_size = file.format.name != "hls" and (file.size or 0) > 0  # a playlist's own is no clue
    # The duration of a live MP4 is that of its first fragment.
    has_length = stream.frames if _is_mp4(stream) else file.duration
    return not (has_size or has_length)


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
