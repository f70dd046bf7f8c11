"""Which bytes of a `torch.distributed.checkpoint` folder some ranks will read.

The rank numbers in the file names cannot tell: a replicated tensor is stored once, in any rank's file.
"""

import pickle
import posixpath
from collections.abc import Collection, Iterable
from pathlib import Path

from ...store.transfer.download import Spans
from ...upstream import dcp_api


def spans(folder: Path, indexes: Iterable[str], saved_size: int, ranks: Collection[int], size: int) -> Spans:
    """For ranks that each hold an even share of every sharded tensor's rows.

    A file that is not named is read whole, as are all whose tensors were sharded in some other way, or whose index
    holds more than torch's own records.
    """
    found: Spans = {}
    for index in indexes:
        try:
            pieces = dcp_api.stored_pieces(folder / index)
        except pickle.UnpicklingError:
            continue
        if not all(
            piece.is_whole or (piece.rows and len(piece.rows) <= -(-piece.of // saved_size)) for piece in pieces
        ):
            continue
        for piece in pieces:
            wanted = found.setdefault(posixpath.join(posixpath.dirname(index), piece.file), [])
            share = -(-piece.of // size)
            readers = range(piece.rows[0] // share, piece.rows[-1] // share + 1) if piece.rows else ()
            if piece.is_whole or any(rank in readers for rank in ranks):
                wanted.append(range(piece.offset, piece.offset + piece.length))
    return found
