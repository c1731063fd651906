"""The engine's end of the ZMQ socket to the frontends and to admin."""

from collections.abc import Iterator

import msgspec
import zmq

from appliance.protocol.messages import ToEngine

Peer = bytes  # ZMQ's name for the other end of a connection.


class FrontendSocket:
    """Typed messages to and from any number of peers. No send ever waits."""

    def __init__(self, address: str) -> None:
        self.socket = zmq.Context().socket(zmq.ROUTER)
        self.socket.setsockopt(zmq.SNDHWM, 0)  # With a limit, a slow frontend would block the loop.
        self.socket.setsockopt(zmq.ROUTER_MANDATORY, 1)  # So that a send tells of a peer's death.
        self.socket.bind(address)
        self._decode = msgspec.msgpack.Decoder(ToEngine).decode
        self._encode = msgspec.msgpack.Encoder().encode

    def receive_all(self) -> Iterator[tuple[Peer, ToEngine]]:
        """The messages that have arrived, without waiting for more."""
        while self.socket.poll(0):
            peer, data = self.socket.recv_multipart()
            yield peer, self._decode(data)

    def send(self, peer: Peer, message: msgspec.Struct) -> bool:
        """Returns False if the peer has gone."""
        try:
            self.socket.send(peer, zmq.SNDMORE)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        self.socket.send(self._encode(message))
        return True
