from ray_ckpt_bridge import BridgeError, StorageError
from ray_ckpt_bridge.core.errors import decode, encode


def test_an_error_keeps_its_kind_across_ranks_and_says_where_it_began():
    ours, other = decode(encode(StorageError("down"), "rank 1")), decode(encode(KeyError("x"), "rank 2"))
    assert (type(ours), str(ours)) == (StorageError, "down [rank 1]")
    assert (type(other), str(other)) == (BridgeError, "KeyError: 'x' [rank 2]")
