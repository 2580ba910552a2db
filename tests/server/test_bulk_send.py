"""Writes that bypass the transport keep their order among those that go through it."""

import asyncio
import random
import socket

import numpy as np
import pytest
import uvloop

from metric_broker.server.transport.bulk_send import broadcast, write_rows
from metric_broker.server.transport.send_buffer import NO_DESCRIPTOR, SendBudget, SendBuffer
from metric_broker.wire.text_columns import PackedText


class Sender(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.buffer = transport, SendBuffer(transport, SendBudget(), pytest.fail)
        self.is_closed = asyncio.Event()

    def pause_writing(self):
        self.buffer.pause()

    def resume_writing(self):
        self.buffer.resume()

    def connection_lost(self, error):
        self.buffer.discard()
        self.is_closed.set()


async def open_connection():
    own_socket, peer = socket.socketpair()
    own_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    peer.setblocking(False)
    return (await asyncio.get_running_loop().create_connection(Sender, sock=own_socket))[1], peer


async def write_at_random(generator):
    loop = asyncio.get_running_loop()
    senders, peers = zip(*[await open_connection() for _ in range(4)], strict=True)
    buffers, expected, bypass_states = [sender.buffer for sender in senders], [b""] * 4, set()
    for _ in range(300):
        rows = [generator.randbytes(generator.choice([0, 3, 100, 20_000])) for _ in buffers]
        bypass_states |= {buffer.descriptor != NO_DESCRIPTOR for buffer in buffers}
        match generator.randrange(3):
            case 0:
                offsets = np.cumsum([0, *map(len, rows)])
                write_rows(buffers, PackedText(np.frombuffer(b"".join(rows), np.uint8), offsets))
            case 1:
                rows = rows[:1] * 4
                broadcast(buffers, rows[0])
            case _:
                for buffer, row in zip(buffers, rows, strict=True):
                    buffer.write(row)
        expected = [unread + row for unread, row in zip(expected, rows, strict=True)]
        index = generator.randrange(4)
        while expected[index] and generator.random() < 0.9:
            data = await loop.sock_recv(peers[index], 65_536)
            assert data and expected[index].startswith(data)
            expected[index] = expected[index][len(data) :]
    assert bypass_states == {False, True}
    for sender, peer in zip(senders, peers, strict=True):
        sender.transport.abort()
        peer.close()


@pytest.mark.parametrize("seed", range(3))
def test_slow_readers_get_every_byte_in_order(seed):
    uvloop.run(write_at_random(random.Random(seed)))


def test_a_write_to_a_closed_peer_ends_the_connection_and_its_descriptor_is_not_used_again():
    async def write_after_close():
        sender, peer = await open_connection()
        sender.transport.pause_reading()
        peer.close()
        broadcast([sender.buffer], b"late")
        await sender.is_closed.wait()
        assert sender.buffer.descriptor == NO_DESCRIPTOR

    uvloop.run(write_after_close())
