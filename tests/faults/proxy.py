"""A relay on loopback that can be told to misbehave."""

import select
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

_METHODS = (b"GET ", b"POST ", b"PUT ", b"PATCH ", b"DELETE ")


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64
    fault = None
    """`silent` or `trickling`, once `healthy_requests` HTTP requests have been passed on."""
    healthy_requests = 0
    delay_s = 0
    """Before each HTTP request."""
    cut_after = None
    """Given a connection's bytes since its last COMMIT, whether to drop this one's answer."""
    refuse = None
    """Given an HTTP request, the status with which to answer it in place of the server."""
    requests = cuts = 0

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target_port, self.port = target_port, self.server_address[1]


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        with suppress(OSError):
            if proxy.target_port is None:
                proxy.requests += 1
                self._misbehave()
                return
            with socket.create_connection(("127.0.0.1", proxy.target_port)) as target:
                for end in (target, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._relay(proxy, target)

    def _relay(self, proxy, target):
        sent = b""
        while True:
            [source, *_], _, _ = select.select([self.request, target], [], [])
            if not (data := source.recv(2**16)):
                return
            if source is target:
                self.request.sendall(data)
                continue
            if data.startswith(_METHODS):
                proxy.requests += 1
                if proxy.fault and proxy.requests > proxy.healthy_requests:
                    self._misbehave()
                    return
                if status := proxy.refuse and proxy.refuse(data):
                    self._refuse(status)
                    return
                time.sleep(proxy.delay_s)
            target.sendall(data)
            if proxy.cut_after:
                sent += data
                if b"COMMIT" in data:
                    if proxy.cut_after(sent):
                        proxy.cuts += 1
                        target.recv(2**16)
                        return
                    sent = b""

    def _refuse(self, status):
        self.request.sendall(
            b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status
        )
        while self.request.recv(2**16):  # the rest of the request
            pass

    def _misbehave(self):
        if self.server.fault == "silent":
            while self.request.recv(2**16):
                pass
            return
        self.request.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n")
        while True:
            self.request.sendall(b" ")
            time.sleep(0.2)


@contextmanager
def running_proxy(target_port=None, **behaviour):
    with Proxy(target_port) as proxy:
        vars(proxy).update(behaviour)
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
