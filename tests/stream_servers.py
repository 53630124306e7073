"""HTTP and RTSP servers on 127.0.0.1, and video for them to send."""

import base64
import io
import os
import re
import socket
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import av
import numpy as np

RATE = 50
LOGIN = "admin:hunter2"


def numbered(number):
    """A frame that tells its number in binary."""
    bits = 255 * np.unpackbits(np.uint8(number % 256)).repeat(8)
    return np.ascontiguousarray(np.broadcast_to(bits[:, None], (48, 64, 3)))


def number_of(pixels):
    return np.packbits(pixels[-2, 4::8, 0] > 128).item()


def pieces(count, format, codec="h264", **options):
    """A video as a live encoder gives it: the bytes that are ready after each frame."""
    sink = io.BytesIO()
    sink.seekable = lambda: False

    def ready():
        data = sink.getvalue()
        sink.seek(0), sink.truncate()
        return data

    with av.open(sink, "w", format, options=dict(flush_packets="1", **options)) as file:
        settings = dict(preset="ultrafast", tune="zerolatency", g="10") if codec == "h264" else {}
        stream = file.add_stream(codec, RATE, settings, width=64, height=48)
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for number in range(1, count + 1):
            frame = av.VideoFrame.from_ndarray(numbered(number), "bgr24")
            frame.pts = number - 1
            file.mux(stream.encode(frame))
            yield ready()
    yield ready()


def paced(items, rate=RATE):
    start = time.monotonic()
    for index, item in enumerate(items):
        time.sleep(max(start + index / rate - time.monotonic(), 0))
        yield item


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def finish_request(self, *arguments):
        with suppress(OSError):  # the client has hung up
            super().finish_request(*arguments)


@contextmanager
def _serving(handler, tls=None):
    with _Server(("127.0.0.1", 0), handler) as server:
        server.stopped = threading.Event()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.stopped.set()
            server.shutdown()


def _is_logged_in(authorization):
    return authorization == "Basic " + base64.b64encode(LOGIN.encode()).decode()


def http_server(pages, ending="close", ranges=False, tls=None):
    """`pages` are by name: bytes for a file, or an iterator of bytes for a stream of no length.

    A stream's `ending` is ``close``, ``break`` or ``stall``. A file that doesn't close ends so
    halfway, unless it is resumed through `ranges`. The page ``silent`` never answers.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            self.close_connection = True
            if name == "silent":
                self.server.stopped.wait()
            elif name not in pages:
                self.send_error(404)
            else:
                page = pages[name]() if callable(pages[name]) else pages[name]
                (self.send_file if isinstance(page, bytes) else self.send_stream)(page)
                if ending == "stall":
                    self.server.stopped.wait()

        def begin(self, status, headers):
            self.send_response(status)
            for header in {"Connection": "close", **headers}.items():
                self.send_header(*header)
            self.end_headers()

        def send_file(self, data):
            size, start = (
                len(data),
                int(re.search(r"\d+", self.headers.get("Range", "0"))[0]) * ranges,
            )
            part = {"Content-Range": f"bytes {start}-{size - 1}/{size}"} if ranges else {}
            self.begin(206 if ranges else 200, {"Content-Length": size - start, **part})
            self.wfile.write(data[start:] if start or ending == "close" else data[: size // 2])

        def send_stream(self, chunks):
            self.begin(200, {"Transfer-Encoding": "chunked"})
            for chunk in filter(None, chunks):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            if ending == "close":
                self.wfile.write(b"0\r\n\r\n")
            elif ending == "break":  # a reset
                self.request.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                os.close(self.request.detach())

        def log_message(self, *_):
            pass

    return _serving(Handler, tls)


def rtsp_server(frames, ending="close"):
    """A camera that asks for `LOGIN`, and sends raw H.264 `frames` inside the connection."""
    description = "v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
    answers = dict(
        DESCRIBE=f"Content-Length: {len(description)}\r\n\r\n{description}",
        SETUP="Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\nSession: 1\r\n\r\n",
    )

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while request := self.rfile.readline().decode():
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                headers, method = dict(line.split(": ", 1) for line in lines), request.split()[0]
                status, rest = "200 OK", answers.get(method, "\r\n")
                if not _is_logged_in(headers.get("Authorization")):
                    status, rest = "401 Unauthorized", 'WWW-Authenticate: Basic realm="a"\r\n\r\n'
                self.wfile.write(f"RTSP/1.0 {status}\r\nCSeq: {headers['CSeq']}\r\n{rest}".encode())
                if method == "PLAY":
                    return self.play()

        def play(self):
            sequence = 0
            for index, frame in enumerate(frames):
                units = re.split(b"\0?\0\0\1", frame)[1:]
                for unit in units:
                    sequence, is_last = (sequence + 1) % 2**16, unit is units[-1]
                    header = 0x80, 96 | is_last << 7, sequence, (index + 1) * 90_000 // RATE, 1
                    packet = struct.pack(">BBHII", *header) + unit
                    self.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
            if ending == "stall":
                self.server.stopped.wait()

    return _serving(Handler)
