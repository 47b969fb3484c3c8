"""Relays TCP from a port on the host's loopback into the sandbox, which has no other way in."""

import socket
import threading
from contextlib import suppress


def start(listener: socket.socket, port: int) -> None:
    """Relays each connection on `listener` to `port` in this network namespace, in threads."""
    listener.set_inheritable(False)
    threading.Thread(target=_accept, args=(listener, port), daemon=True).start()


def _accept(listener: socket.socket, port: int) -> None:
    while True:
        with suppress(OSError):
            threading.Thread(target=_relay, args=(listener.accept()[0], port), daemon=True).start()


def _relay(outside: socket.socket, port: int) -> None:
    with outside, socket.socket() as inside:
        if inside.connect_ex(("127.0.0.1", port)) == 0:
            replies = threading.Thread(target=_copy, args=(inside, outside), daemon=True)
            replies.start()
            _copy(outside, inside)
            replies.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
