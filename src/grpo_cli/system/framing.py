"""Messages between the trainer and its worker processes: each is its length, and then its pickle."""

import asyncio
import pickle
import socket
from typing import Any

_HEADER_BYTES = 8


def frame(message: Any) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_HEADER_BYTES) + data


def receive(connection: socket.socket) -> Any:
    """Waits for the next message. Raises EOFError once the other side has closed."""
    return pickle.loads(_read(connection, int.from_bytes(_read(connection, _HEADER_BYTES))))


async def receive_from(reader: asyncio.StreamReader) -> Any:
    """The same, from a stream."""
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(_HEADER_BYTES))))


def _read(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (part := connection.recv(count - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += part
    return data
