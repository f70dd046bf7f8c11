"""The mover, over a source that is neither the store nor a folder."""

from threading import Event

import pytest
import xxhash

from ray_ckpt_bridge import DamagedCheckpointError
from ray_ckpt_bridge.core.manifest import FileEntry
from ray_ckpt_bridge.store.backends.backend import Missing, Transient
from ray_ckpt_bridge.store.transfer import blocks, download
from ray_ckpt_bridge.store.transfer.retry import Retrier

DATA = b"0123456789"
ENTRY = FileEntry("file", 10, 0, 6, [xxhash.xxh3_128_hexdigest(part) for part in (DATA[:6], DATA[6:])])


class Memory:
    """Each read gets the next of `answers`, and the last is repeated."""

    connections, retry = 1, Retrier(5)

    def __init__(self, *answers):
        self.answers = list(answers)

    def uri(self, key=""):
        return f"memory:{key}"

    def chunks(self, key, offset, length):
        answer = self.answers.pop(0) if self.answers[1:] else self.answers[0]
        if isinstance(answer, Exception):
            raise answer
        yield answer[offset : offset + length]


def test_a_download_outlasts_wrong_short_and_failed_reads(tmp_path):
    source = Memory(DATA[::-1], DATA[:3], Transient("reset"), DATA)
    assert download.download(source, [ENTRY], tmp_path, overwrite=False) == 10
    assert (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize(("answer", "words"), [(DATA[::-1], "differs"), (DATA[:8], "differs"), (Missing(), "missing")])
def test_a_lasting_fault_is_damage_at_the_source(answer, words):
    with pytest.raises(DamagedCheckpointError, match=f"memory:file .*{words}"):
        blocks.move(blocks.blocks_of(ENTRY)[1], Memory(answer), blocks.discard, Event())


@pytest.mark.parametrize("answers", [[Missing()], [Transient("reset")], [DATA[::-1]], [DATA, DATA[::-1]]])
def test_a_cache_that_lacks_the_block_or_loses_it_meanwhile_is_passed_over(answers):
    good, written = Memory(DATA), {}
    caches = [Memory(*answers), good]
    block = blocks.blocks_of(ENTRY)[1]
    assert blocks.move(block, Memory(Missing()), lambda chunk, at: written.update({at: chunk}), Event(), caches) is good
    assert written == {6: DATA[6:]}
