"""Blocks between nodes: who is answered, and what a peer that fails costs."""

import http.client
import random
import socket
import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest

from ray_ckpt_bridge import DamagedCheckpointError
from ray_ckpt_bridge.core import sharing
from ray_ckpt_bridge.store.transfer import peers
from ray_ckpt_bridge.store.transfer.download import download, in_this_process
from ray_ckpt_bridge.store.transfer.fill import Route
from ray_ckpt_bridge.store.transfer.peers import Offers, Peer, serving
from ray_ckpt_bridge.store.transfer.upload import upload

BLOCK, SECRET = 5 << 20, "the job's secret"
DATA = random.Random(0).randbytes(2 * BLOCK + 100)


class Pair:
    """A stored file of three blocks, and another node that may offer them."""

    def __init__(self, run, proxy, folder, port):
        self.run, self.proxy, self.folder, self.offers = run, proxy, folder, Offers(folder / "offers")
        (folder / "weights").write_bytes(DATA)
        self.entries, self.peer = upload(run, folder, {"weights": len(DATA)}), Peer("127.0.0.1", port, SECRET)

    def offer(self):
        for offset in range(0, len(DATA), BLOCK):
            assert self.offers.add("weights", offset, self.folder / "weights")

    def download(self, to="to", route=None, offers=None, spans=None):
        """Returns how many blocks came from the store."""
        routes = {("weights", number): route or Route(self.peer, waits=True) for number in range(3)}

        def mover(fill, *rest):
            return in_this_process(replace(fill, routes=routes, offers=offers), *rest)

        self.proxy.log.clear()
        download(self.run, self.entries, self.folder / to, overwrite=True, mover=mover, spans=spans)
        assert spans or (self.folder / to / "weights").read_bytes() == DATA
        return len(self.proxy.requests("GET"))


@pytest.fixture
def pair(proxied, proxy, tmp_path):
    (tmp_path / "offers").mkdir()
    with serving("127.0.0.1", tmp_path / "offers", SECRET) as port:
        yield Pair(proxied, proxy, tmp_path, port)


def test_a_block_that_is_yet_to_come_is_waited_for(pair):
    threading.Timer(0.2, pair.offer).start()
    assert pair.download() == 0


def test_a_node_passes_on_whole_blocks_of_which_it_keeps_a_part(pair):
    spans = {"weights": [range(10, 20), range(BLOCK, 2 * BLOCK + 1)]}
    assert pair.download("first", Route(is_passed_on=True), pair.offers, spans) == 3
    assert (pair.folder / "first/weights").read_bytes()[:30] == bytes(10) + DATA[10:20] + bytes(10)
    assert pair.download() == 0


@pytest.mark.parametrize("fault", ["lies", "is cut short", "has nothing", "is gone", "is silent", "has another secret"])
def test_a_peer_that_fails_costs_only_time(pair, fault, monkeypatch, caplog):
    with ExitStack() as stack:
        if fault == "has nothing":
            pair.offers.end()
        else:
            pair.offer()
        if fault in ("lies", "is cut short"):
            (pair.folder / "weights").write_bytes(DATA[::-1] if fault == "lies" else DATA[:100])
        elif fault == "has another secret":
            pair.peer.secret = "another job's"
        elif fault in ("is gone", "is silent"):
            other = stack.enter_context(socket.socket())
            other.bind(("127.0.0.1", 0))
            pair.peer.port = other.getsockname()[1]
            if fault == "is silent":
                other.listen()
                monkeypatch.setattr(peers, "PATIENCE", 0.1)
                monkeypatch.setattr(peers, "_SLOWEST", 1e12)
        assert pair.download() == 3
    assert "did not come intact and in time from the node 127.0.0.1" in caplog.text


def test_damage_in_the_store_is_named_as_such_and_ends_the_others_wait(pair):
    pair.run.write("weights", b"!" + DATA[1:])
    with pytest.raises(DamagedCheckpointError, match="differs from what was saved"):
        pair.download("first", Route(is_passed_on=True), pair.offers)
    assert b"".join(pair.peer.chunks("weights", 0, BLOCK)) == b""


def test_nobody_without_the_secret_is_answered_and_nothing_but_offers_is_served(pair):
    def status(path, signature):
        connection = http.client.HTTPConnection("127.0.0.1", pair.peer.port, timeout=10)
        connection.request("GET", path, headers={"Authorization": signature} if signature else {})
        with connection.getresponse() as reply:
            return reply.status, DATA[:10] in reply.read()

    pair.offer()
    path, outside = f"/{peers._name('weights', 0)}/10", "/../weights/10"
    assert status(path, peers._signature(SECRET, path)) == (200, True)
    for signature in (None, "é", peers._signature("", path), peers._signature(SECRET, f"{path}0")):
        assert status(path, signature) == (403, False)
    assert status(outside, peers._signature(SECRET, outside)) == (403, False)
    assert SECRET not in repr(pair.peer)


def test_each_block_has_one_fetcher_and_they_share_the_work():
    first, waits = (None, False, True), lambda node: (node, True, False)
    assert sharing.plan([5, 5], {0: "nn", 2: "nn"}) == {0: [first, waits(2)], 2: [waits(0), first]}
    assert sharing.plan([5, 5], {0: "h.", 1: "n.", 2: "nn"}) == {
        0: [],
        1: [(0, False, True)],
        2: [waits(1), (None, False, False)],
    }
