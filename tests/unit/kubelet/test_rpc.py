"""Calls to a kubelet that is going down at that very moment."""

import asyncio
import socket

import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection

from gpuyard.kubelet import deviceplugin_pb2 as pb
from gpuyard.kubelet.rpc import KubeletError, call


async def calling(path, turns):
    """A call that has had that many turns of the loop, and kubelet's end of its connection."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        listener.setblocking(False)
        task = asyncio.create_task(call(path, "/a/b", pb.Empty(), pb.Empty))
        while True:
            await asyncio.sleep(0)
            try:
                peer = listener.accept()[0]
                break
            except BlockingIOError:
                continue
    for _ in range(turns):
        await asyncio.sleep(0)
    return task, peer


def going_away():
    connection = H2Connection(H2Configuration(client_side=False))
    connection.initiate_connection()
    connection.close_connection()
    return connection.data_to_send()


@pytest.mark.parametrize("turns", range(6))
@pytest.mark.parametrize("last_words", [b"", going_away(), b"not HTTP/2 at all"], ids=list("abc"))
async def test_whenever_kubelet_hangs_up_the_error_is_ours(tmp_path, turns, last_words):
    task, peer = await calling(tmp_path / "s", turns)
    with peer:
        peer.send(last_words)
    with pytest.raises(KubeletError):
        await task


@pytest.mark.parametrize("turns", range(6))
async def test_a_cancellation_is_not_lost_in_a_hang_up(tmp_path, turns):
    task, peer = await calling(tmp_path / "s", 10)
    peer.close()
    for _ in range(turns):
        await asyncio.sleep(0)
    cancelled = task.cancel()
    with pytest.raises(asyncio.CancelledError if cancelled else KubeletError):
        await task
