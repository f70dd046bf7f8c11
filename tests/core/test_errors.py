import json
import pickle

from ray_ckpt_bridge import BridgeError, StorageError
from ray_ckpt_bridge.core.errors import decode, encode


def test_an_error_keeps_its_kind_across_ranks_and_says_where_it_began():
    ours, other = decode(encode(StorageError("down"), "rank 1")), decode(encode(KeyError("x"), "rank 2"))
    assert (type(ours), str(ours)) == (StorageError, "down [rank 1]")
    assert (type(other), str(other)) == (BridgeError, "KeyError: 'x' [rank 2]")


def test_a_storage_error_keeps_its_parts_across_processes_and_ranks():
    error = StorageError("No bucket.", "Create it.", "no-bucket")
    pickled, sent = pickle.loads(pickle.dumps(error)), decode(json.loads(json.dumps(encode(error, "rank 1"))))
    assert (str(pickled), str(sent)) == ("No bucket. Create it.", "No bucket. Create it. [rank 1]")
    for copy in (pickled, sent):
        assert (copy.problem, copy.remedy, copy.code) == ("No bucket.", "Create it.", "no-bucket")
