"""``dab-mm track`` on RTSP and HTTP streams and cameras. Every server is one that a test starts."""

import csv
import gc
import mmap
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stream_servers import LOGIN, RATE, http_server, number_of, numbered, paced, pieces, rtsp_server

import dab_mm
from dab_mm.apis.results import Tracks
from dab_mm.cli import main
from dab_mm.commands.track_files import TrackFiles
from dab_mm.data import live, urls
from dab_mm.data.footage import open_footage
from dab_mm.data.mot_file import read_rows
from dab_mm.inference.tiles import Tiling

pytestmark = pytest.mark.filterwarnings("ignore:The demuxer did not use")

SECRETS = ("hunter2", "pathtoken", "querytoken")
FRAGMENTS = dict(movflags="frag_every_frame+empty_moov")


class FakeTracker:
    """In `Tracker`'s place. It starts new tracks in each frame, and notes what it was given."""

    can_explain, classes, tiling = False, ("car",), Tiling(None, None, None, None)

    def __init__(self):
        self.before_update, self.reported_labels, self.count = lambda: None, [0], 1

    def reset(self):
        self.number, self.seen = 1, {}

    def skip(self, count):
        self.number += count

    def update(self, pixels):
        self.before_update()
        self.seen[self.number] = number_of(pixels)
        ids = self.number * self.count + np.arange(self.count)
        columns = np.ones((len(ids), 4)), ids, np.ones(len(ids)), np.zeros_like(ids)
        self.number += 1
        return Tracks(*columns, self.classes, pixels, None)


@pytest.fixture(autouse=True)
def tracker(monkeypatch):
    fake = FakeTracker()
    monkeypatch.setattr("dab_mm.commands.model_tracker.Tracker", lambda *_, **__: fake)
    monkeypatch.setenv("no_proxy", "*")
    return fake


@pytest.fixture
def track(tmp_path, capfd):
    """Runs the command, and checks that no secret is in what it prints or writes."""

    def run(*sources):
        status, out = 0, tmp_path / "out"
        try:
            main(["track", "model.pth", *map(str, sources), "--out", str(out)])
        except SystemExit as exit:
            status = exit.code
        printed = capfd.readouterr()
        errors = printed.err + (status if isinstance(status, str) else "")
        files = [path for path in out.rglob("*") if path.is_file()]
        everything = f"{printed.out}{errors}{files}".encode() + b"".join(
            p.read_bytes() for p in files
        )
        assert not [secret for secret in SECRETS if secret.encode() in everything]
        return SimpleNamespace(status=status, summary=printed.out, errors=errors, out=out)

    return run


@contextmanager
def live_url(kind, count, ending="close", pace=paced):
    if kind == "rtsp":
        server = rtsp_server(pace(pieces(count, "h264")), ending)
    else:
        codec = "mjpeg" if kind == "mpjpeg" else "h264"
        options = FRAGMENTS if kind == "mp4" else {}
        server = http_server({"pathtoken": pace(pieces(count, kind, codec, **options))}, ending)
    with server as host:
        yield f"{'rtsp' if kind == 'rtsp' else 'http'}://{LOGIN}@{host}/pathtoken?key=querytoken"


def table_and_video(out):
    """The frames and seconds in the one table, and the numbers and times that its video shows."""
    ((table,), (video,)) = out.glob("*.csv"), out.glob("*.mp4")
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = {int(row["frame"]): float(row["seconds"]) for row in csv.DictReader(file)}
    assert read_rows(table.with_suffix(".txt"))["frame"].tolist() == list(rows)
    with av.open(str(video)) as file:
        shown = {number_of(f.to_ndarray(format="bgr24")): f.time for f in file.decode(video=0)}
    assert shown == pytest.approx(rows, abs=1e-3)
    return rows


@pytest.mark.parametrize("kind", ["rtsp", "mpegts", "mp4", "flv", "mpjpeg"])
def test_a_slow_tracker_keeps_up_with_a_live_stream(kind, tracker, track):
    tracker.before_update = lambda: time.sleep(0.1)
    with live_url(kind, 60) as url:
        run = track(url)
    rows = table_and_video(run.out)
    assert (min(rows), max(rows)) == (1, 60) and len(rows) < 30
    assert f"Frames: {len(rows)}. Dropped: {60 - len(rows)}. Tracks: {len(rows)}." in run.summary
    assert tracker.seen == {number: number for number in rows}  # it was told of each gap
    if kind != "mpjpeg":  # which has neither timestamps nor an orderly end
        assert run.status == 0 and "The live footage ended" in run.summary
        assert rows == pytest.approx({number: (number - 1) / RATE for number in rows}, abs=1e-3)


def test_motion_jpeg_is_timed_by_its_arrival(track):
    with live_url("mpjpeg", 10, pace=lambda frames: paced(frames, 8)) as url:
        rows = table_and_video(track(url).out)
    assert rows[10] > 0.5  # FFmpeg's own timestamps end at 0.36


def test_a_camera_keeps_up_and_each_recording_is_kept(tracker, track, monkeypatch):
    def camera(number):
        frames = paced(map(numbered, range(1, 31)), 100)
        read = lambda: (True, next(frames, None))  # noqa: E731
        return SimpleNamespace(isOpened=lambda: True, get=lambda _: 10, read=read, release=int)

    monkeypatch.setattr("cv2.VideoCapture", camera)
    tracker.before_update = lambda: time.sleep(0.1)
    run = track(2)
    rows = table_and_video(run.out)
    assert max(rows) == 30 and f"Dropped: {30 - len(rows)}." in run.summary and len(rows) < 20
    assert "camera2_2.txt" in track(2).summary and (run.out / "camera2.txt").exists()


@pytest.mark.parametrize("wait, expected", [(0, [9]), (60, range(1, 10))])
def test_only_frames_that_have_waited_too_long_are_dropped(wait, expected, monkeypatch):
    monkeypatch.setattr(live, "_MAX_WAIT_SECONDS", wait)
    is_busy, have_come = threading.Event(), threading.Event()

    def arrivals():
        yield 0
        is_busy.wait()
        yield from range(1, 10)
        have_come.set()

    frames = live.keeping_up(arrivals(), "camera")
    assert next(frames) == 0
    is_busy.set(), have_come.wait()
    assert list(frames) == list(expected)


def recording(path, count):
    """As encoders write it by default: an MP4 has its index at its end, too far to go back from."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(
            "h264", RATE, dict(preset="ultrafast", qp="0"), width=64, height=48
        )
        for number in range(1, count + 1):
            pixels = numbered(number).copy()
            pixels[:32] = np.random.default_rng(number).integers(0, 256, (32, 64, 3))
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "bgr24")))
        file.mux(stream.encode())
    return path.read_bytes()


def playlist(segments, end="#EXT-X-ENDLIST\n"):
    entries = "".join(f"#EXTINF:0.2,\n{segment}\n" for segment in segments)
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n{entries}{end}".encode()


def segments(count):
    frames = list(pieces(10 * count, "mpegts"))
    return {f"{n}.ts": b"".join(frames[10 * n : 10 * n + 10]) for n in range(count)}


@pytest.mark.parametrize("name", ["street.mp4", "street.mkv", "street.ts", "pathtoken.m3u8"])
def test_a_recording_over_http_loses_no_frame(name, tracker, track, tmp_path):
    tracker.before_update = lambda: time.sleep(0.3 * (tracker.number == 1))
    pages = segments(6)
    pages[name] = playlist(pages) if "m3u8" in name else recording(tmp_path / name, 60)
    with http_server(pages) as host:
        run = track(f"HTTP://{LOGIN}@{host}/pathtoken/{name}?key=querytoken")
    assert run.status == 0 and "Dropped" not in run.summary
    assert table_and_video(run.out) == pytest.approx({n: (n - 1) / RATE for n in range(1, 61)})
    assert (run.out / "street.csv").exists() == ("street" in name)


def test_a_live_playlist_is_played_rather_than_taken_a_segment_at_a_time():
    pages = segments(3)
    lists = iter([playlist(pages, end="")])
    pages["live.m3u8"] = lambda: next(lists, playlist(list(pages)[:3]))
    with http_server(pages) as host:
        footage = open_footage(f"http://{host}/live.m3u8")
        arrivals = {frame.number: time.monotonic() for frame in footage.frames}
    assert footage.is_live and len(arrivals) > 20 and arrivals[30] - min(arrivals.values()) > 0.3


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(live, "TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(live, "_SECONDS_TO_CLOSE", 0)


@pytest.mark.parametrize(
    "kind, ending, cause",
    [
        ("mpegts", "break", "the stream broke off"),
        ("mpegts", "stall", "stalled: no frame came in 1 seconds"),
        ("rtsp", "stall", "stalled: no frame came in 1 seconds"),
    ],
)
@pytest.mark.usefixtures("impatient")
def test_results_are_kept_when_a_stream_fails(kind, ending, cause, track):
    with live_url(kind, 99, ending, pace=lambda frames: paced(frames, 200)) as url:
        run = track(url)
    assert run.status == 1 and run.errors.count("dab-mm:") == 1 and cause in run.errors
    assert max(table_and_video(run.out)) > 80


@pytest.mark.parametrize(
    "name, ending, cause",
    [("a.mkv", "break", "damaged"), ("a.ts", "break", "damaged"), ("a.ts", "stall", "stalled")],
)
@pytest.mark.usefixtures("impatient")
def test_results_are_kept_when_a_download_fails(name, ending, cause, track, tmp_path):
    with http_server({name: recording(tmp_path / name, 120)}, ending) as host:
        run = track(f"http://{LOGIN}@{host}/{name}")
    assert run.status == 1 and cause in run.errors
    assert read_rows(run.out / "a.txt")["frame"][:40].tolist() == list(range(1, 41))


def test_a_download_is_resumed_where_the_server_allows_it(track, tmp_path):
    with http_server({"a.mkv": recording(tmp_path / "a.mkv", 60)}, "break", ranges=True) as host:
        run = track(f"http://{host}/a.mkv")
    assert run.status == 0 and list(table_and_video(run.out)) == list(range(1, 61))


def test_ctrl_c_keeps_the_results_and_begins_no_other_footage(tracker, track):
    tracker.before_update = lambda: len(tracker.seen) == 3 and signal.raise_signal(signal.SIGINT)
    with live_url("rtsp", 10**4) as url:
        run = track(url, url + "2")
    assert run.status == 130 and len(table_and_video(run.out)) == 3
    assert "Footage: 1 tracked with faults; 1 not begun." in run.summary


@pytest.mark.usefixtures("impatient")
def test_a_stream_that_cant_be_opened_ends_in_one_message(track):
    pages = {"page.html": b"<html></html>", "notes.txt": b"Some words.\n" * 500}
    with http_server(pages) as web, rtsp_server([]) as camera, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # and it never listens
        for url, cause in {
            f"http://{LOGIN}@{web}/silent": f"http://{web}/...: can't be opened: no video came",
            f"http://{web}/pathtoken?querytoken": "404 Not Found",
            f"http://{web}/page.html": "can't be opened: Invalid data",
            f"http://{web}/notes.txt": "not a readable video",
            f"rtsp://guest:hunter2@{camera}/pathtoken": "401 Unauthorized",
            f"rtsp://{LOGIN}@127.0.0.1:{unused.getsockname()[1]}": "Connection refused",
            f"rtsp:/{LOGIN}@{camera}": "must start with http://, https://, rtsp://, rtsps://",
            f"rtmp://{web}/pathtoken": "must start with",
        }.items():
            run = track(url)
            assert cause in run.errors and "\n" not in run.errors and not run.out.exists()
        assert "unrecognized" in track("a.mp4", "--no-video", f"rtsp://{LOGIN}@{camera}").errors
        with pytest.raises(SystemExit, match=r"^dab-mm: rtsp://\.\.\.: only dab-mm track"):
            main(["detect", "model.pth", f"rtsp://{LOGIN}@{camera}", "--out", str(run.out)])


@pytest.mark.parametrize("form", ["file:{}", "file://{}", "crypto+file:{}", "concat:{}"])
def test_a_playlist_cant_name_a_local_file(form, track, tmp_path):
    (private := tmp_path / "private.ts").write_bytes(segments(1)["0.ts"])
    pages = {
        "list.m3u8": playlist([form.format(private)]),
        "list.ffconcat": f"ffconcat version 1.0\nfile {form.format(private)}\n".encode(),
    }
    with http_server(pages) as host:
        run = track(*(f"http://{host}/{name}" for name in pages))
    assert "Footage: 2 failed." in run.summary and not run.out.exists()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_https_needs_a_trusted_certificate(track, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    command += " -out cert.pem -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with http_server(segments(1), tls=tls) as host:
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        assert "is not trusted" in track(f"https://{host}/0.ts").errors
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert "Frames: 10." in track(f"https://{host}/0.ts").summary


@given(
    st.text(":/?#@.%&=;[] ", max_size=3),
    st.sampled_from(["rtsp://user:{}@host/a", "http://host/{}/a.mp4", "https://host:1/a.mp4?k={}"]),
)
def test_no_part_of_a_secret_is_shown_whatever_characters_it_has(marks, form):
    url = form.format(f"secret{marks}secret")
    assert (
        "secret" not in f"{urls.without_secrets(url)} {urls.host_name(url)} {urls.file_name(url)}"
    )


def test_the_detector_reads_a_stream_too(checkpoints):
    with live_url("mpegts", 30, pace=iter) as url:
        found = list(dab_mm.Detector(checkpoints("detr_r50")).stream(url))
    assert number_of(found[-1].image) == 30


def growth_of_memory(measure, length, track, monkeypatch):
    """From frame `length` of a live stream to ten times that. Frames come as they are tracked."""
    sizes, may_send, add = {}, threading.Semaphore(60), TrackFiles.add  # 60, to open it
    previous = 0

    def add_and_measure(files, frame, tracks):
        nonlocal previous
        add(files, frame, tracks)
        may_send.release(frame.number - previous)
        for mark in (length, 10 * length):
            if previous < mark <= frame.number:
                gc.collect()
                sizes[mark] = measure()
        previous = frame.number

    def in_step(frames):
        return (frame for frame in frames if may_send.acquire())

    monkeypatch.setattr(TrackFiles, "add", add_and_measure)
    monkeypatch.setattr(live, "_MAX_WAIT_SECONDS", 60)
    with live_url("rtsp", 10 * length, pace=in_step) as url:
        assert track(url).status == 0
    return sizes[10 * length] - sizes[length]


def test_pythons_memory_is_flat_over_a_stream_ten_times_as_long(tracker, track, monkeypatch):
    tracker.count, tracker.before_update = 3, lambda: tracker.seen.clear()

    def growth():
        tracemalloc.start()
        try:
            with monkeypatch.context() as patch:
                return growth_of_memory(
                    lambda: tracemalloc.get_traced_memory()[0], 100, track, patch
                )
        finally:
            tracemalloc.stop()

    # Any large table of the process may be resized during one stream. A leak shows in each.
    assert min(growth(), growth()) < 60_000


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_is_flat_over_a_stream_ten_times_as_long(checkpoints, track, monkeypatch):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    real = dab_mm.Tracker(checkpoints("transcenter_demo"), score_thr=0)
    monkeypatch.setattr("dab_mm.commands.model_tracker.Tracker", lambda *_, **__: real)
    growth = growth_of_memory(resident_bytes, 200, track, monkeypatch)
    assert growth < 10e6
