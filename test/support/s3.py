"""A real S3 server on 127.0.0.1, and a relay in front of it that can fail."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import s3fs

from test.support.ranks import free_ports, wait_until

STATUSES = {"busy": 503, "unheard of": 418, "no upload": 404}
KEYS = {"key": "dummy", "secret": "dummy"}


def options_for(port, **more):
    place = {
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
    }
    return {**KEYS, **place, **more}


class Server:
    """SeaweedFS if `weed` is on the PATH, and else moto. Only the former keeps data on a stop."""

    def __init__(self, folder):
        self.is_durable = bool(shutil.which("weed"))
        assert self.is_durable or not os.environ.get("CI"), "CI must have SeaweedFS on the PATH"
        self._folder, self._ports = folder, free_ports(8)
        self.port = self._ports[0]
        self.options = options_for(self.port)
        config = {"retries": {"total_max_attempts": 1}}
        self.fs = s3fs.S3FileSystem(**self.options, config_kwargs=config, use_listings_cache=False)
        self.fs.retries = 1

    def start(self):
        keys = {"AWS_ACCESS_KEY_ID": KEYS["key"], "AWS_SECRET_ACCESS_KEY": KEYS["secret"]}
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                self._command(), cwd=self._folder, env=os.environ | keys, stdout=log, stderr=log
            )
        wait_until(self._takes_writes, "the S3 server", 90)

    def kill(self):
        self._process.send_signal(signal.SIGKILL)
        self._process.wait()

    def new_url(self):
        return f"s3://tests/{secrets.token_hex(4)}"

    def _command(self):
        if not self.is_durable:
            return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        parts = ("s3", "master", "volume", "filer")
        flags = [f"-{part}.port{kind}" for kind in ("", ".grpc") for part in parts]
        return [
            *("weed", "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"),
            *("-volume.max=64", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *(f"{flag}={port}" for flag, port in zip(flags, self._ports, strict=True)),
        ]

    def _takes_writes(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-2000:]
        with suppress(Exception):
            with suppress(FileExistsError):
                self.fs.call_s3("create_bucket", Bucket="tests")
            self.fs.pipe_file("tests/probe", bytes(1 << 16))
            return True


class Relay:
    """Passes connections on to `port`. `fault` sees what a client sends, and may name a fault.

    "refuse" hangs up instead, one of STATUSES answers so, "hang" says nothing, "no upload"
    denies one as AWS does, and "lose the answer" lets the request through first.
    `fired` lists the faults, and `requests` all heads.
    """

    def __init__(self, port):
        self.fault, self.fired, self.requests = lambda _: None, [], []
        self._target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port, self._sockets = self._listener.getsockname()[1], []
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        _hang_up(self._listener, *self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server, muted = socket.create_connection(("127.0.0.1", self._target)), []
                self._sockets += [client, server]
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for way in (self._forward, self._answer):
                    threading.Thread(target=way, args=(client, server, muted), daemon=True).start()

    def _forward(self, client, server, muted):
        with suppress(OSError):
            while sent := client.recv(1 << 20):
                is_request = sent.startswith(
                    (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")
                )
                head = sent.partition(b"\r\n\r\n")[0].decode() if is_request else ""
                self.requests += [head] if head else []
                if fault := head and self.fault(head):
                    self.fired.append(fault)
                if fault == "hang":
                    return
                if fault in STATUSES:
                    body = b"<Error><Code>NoSuchUpload</Code></Error>" * (fault == "no upload")
                    client.sendall(
                        b"HTTP/1.1 %d No\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s"
                        % (STATUSES[fault], len(body), body)
                    )
                if fault in ("refuse", *STATUSES):
                    break
                muted += [True] if fault else []
                server.sendall(sent)
        _hang_up(client, server)

    def _answer(self, client, server, muted):
        with suppress(OSError):
            while (sent := server.recv(1 << 20)) and (not muted or b" 100 " in sent[:20]):
                client.sendall(sent)
        _hang_up(client, server)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
