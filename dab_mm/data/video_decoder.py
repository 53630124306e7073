"""Decoding past damage, so that each frame keeps its own number."""

import heapq
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from dab_mm.compat.pyav import av

_MAX_GAP_SECONDS = 60  # a longer gap is a jump of the clock
_MAX_JITTER_SECONDS = 0.2  # and so is a longer step back
_SLACK_SECONDS = 0.2  # a container's duration may include padding that no packet accounts for
_LOST_FRAMES_TO_NAME = 4


class Decoded(NamedTuple):
    number: int  # from 1
    seconds: float  # since frame 1
    frame: Any  # PyAV's


class VideoDecoder:
    """Decodes a PyAV video stream once, and notes what is wrong with it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.read_error: str | None = None
        self._is_damaged = False
        self._first_lost: list[int] = []  # the numbers of frames that could not be decoded
        self._num_frames = self._num_packets = self._num_lost = 0
        self._video_end = self._file_end = 0.0  # in seconds, of the packets so far
        self._frame_time = 1 / float(stream.average_rate or stream.guessed_rate or 1)
        self._is_steady = True  # whether the frames before any damage came at that pace
        self._due = None if stream.start_time is None else stream.start_time * stream.time_base

    def packets(self) -> Iterator[Any]:
        """The stream's packets, as far as the file can be read."""
        try:
            for packet in self._stream.container.demux():
                if not packet.size:
                    continue
                start = packet.pts if packet.pts is not None else packet.dts or 0
                end = float((start + (packet.duration or 1)) * packet.time_base)
                self._file_end = max(self._file_end, end)
                if packet.stream.index == self._stream.index:
                    self._video_end = max(self._video_end, end)
                    self._num_packets += 1
                    yield packet
        except av.FFmpegError as error:
            self.read_error = error.strerror
        except IndexError:  # PyAV's way to end a file in which a stream began late
            return

    def frames(self) -> Iterator[Decoded]:
        """Each frame that can be decoded."""
        clock = _Clock(self._stream, self._frame_time)
        failed: list[int] = []  # a heap of timestamps, because frames are stored out of order
        for packet in self._packets_and_flush():
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                frames, self._is_damaged = [], True
                if packet is not None and not packet.is_discard:
                    heapq.heappush(failed, packet.pts or packet.dts or 0)
            for frame in frames:
                self._is_damaged |= frame.is_corrupt
                num_failed = 0
                while failed and (frame.pts is None or failed[0] <= frame.pts):
                    num_failed += heapq.heappop(failed) != frame.pts
                self._lose(max(num_failed, self._num_missing_before(frame)))
                self._num_frames += 1
                yield Decoded(self._num_frames, clock.seconds_at(self._num_frames, frame), frame)
        self._lose(len(failed))

    def faults(self) -> list[str]:
        """What was wrong, once `frames` has ended."""
        faults = []
        if self._num_lost:
            unnamed = self._num_lost - len(self._first_lost)
            lost = ", ".join(map(str, self._first_lost)) + f" and {unnamed} more" * bool(unnamed)
            faults.append(f"frame {lost} can't be decoded")
        elif self._is_damaged:
            faults.append("some frames have errors")
        if self.read_error:
            faults.append(f"reading failed after frame {self._num_frames}: {self.read_error}")
        elif self._is_cut_short():
            faults.append(f"it is cut short after frame {self._num_frames}")
        elif not self._num_frames:
            faults.append("it has no frames")
        return faults

    def _packets_and_flush(self) -> Iterator[Any]:
        for packet in self.packets():
            self._is_damaged |= packet.is_corrupt
            yield packet
        yield None

    def _num_missing_before(self, frame: Any) -> int:
        """Damage also takes frames without an error. At a steady rate, the gap tells how many."""
        if frame.pts is None:
            return 0
        time = frame.pts * self._stream.time_base
        delay = 0 if self._due is None else time - self._due
        self._due = time + self._frame_time
        is_on_time = abs(delay) < self._frame_time / 4
        if delay < 0 or not self._is_damaged:
            self._is_steady &= is_on_time
        if self._is_steady and delay < _MAX_GAP_SECONDS:
            return round(delay / self._frame_time)
        return 0

    def _lose(self, count: int) -> None:
        numbers = range(self._num_frames + 1, self._num_frames + 1 + count)
        self._first_lost += numbers[: _LOST_FRAMES_TO_NAME - len(self._first_lost)]
        self._num_frames += count
        self._num_lost += count

    def _is_cut_short(self) -> bool:
        """Whether the packets end before the header says that they should."""
        stream, file = self._stream, self._stream.container
        if file.format.flags & av.format.Flags.no_timestamps.value:
            return False  # a raw stream has no header, and its duration is a guess
        if not stream.frames:
            duration = (file.duration or 0) / av.time_base
            return self._file_end < duration - self._frame_time - _SLACK_SECONDS
        # A sound file may count frames that it doesn't show, so the time must fall short too.
        # An AVI counts in ticks, and FFmpeg fits its duration to what is left of the file.
        ticks = stream.frames if file.format.name == "avi" else stream.duration or 0
        ends_early = self._video_end < ticks * stream.time_base - self._frame_time / 2
        return self._num_packets < stream.frames and ends_early


class _Clock:
    """Follows the timestamps. Where one is missing or jumps, it goes on at the stated pace."""

    def __init__(self, stream: Any, frame_time: float) -> None:
        file = stream.container
        self._time_base, self._frame_time = stream.time_base, frame_time
        self._is_avi = file.format.name == "avi"  # which stores only the times of decoding
        may_jump = file.format.flags & av.format.Flags.ts_discont.value or not file.duration
        self._max_step = _MAX_GAP_SECONDS if may_jump else math.inf
        self._number, self._seconds = 1, 0.0
        self._timestamp: int | None = None

    def seconds_at(self, number: int, frame: Any) -> float:
        timestamp = frame.dts if self._is_avi else frame.pts
        step = (number - self._number) * self._frame_time
        if timestamp is not None and self._timestamp is not None:
            stated = float((timestamp - self._timestamp) * self._time_base)
            step = stated if -_MAX_JITTER_SECONDS < stated < self._max_step else step
        self._number, self._timestamp = number, timestamp
        self._seconds += step
        return self._seconds
