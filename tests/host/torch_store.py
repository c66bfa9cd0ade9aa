"""PyTorch's side of the store test: a client of our server, and a server for our client."""

import os
import socket
import sys
from datetime import timedelta

from torch.distributed import DistStoreError, TCPStore

ours = TCPStore("127.0.0.1", int(sys.argv[1]), timeout=timedelta(seconds=60))
ours.multi_set(["a", "b"], ["1", ""])
ours.append("a", "2")
assert ours.multi_get(["a", "b"]) == [b"12", b""]
assert ours.add("a", 3) == 15
assert ours.compare_set("c", "x", "y") == b"x"
assert ours.compare_set("c", "", "y") == b"y"
assert ours.check(["a", "c"]) and not ours.check(["a", "absent"])
assert ours.delete_key("b") and not ours.delete_key("b")
assert ours.num_keys() == len(ours.list_keys()) == 2
ours.queue_push("queue", "first")
ours.queue_push("queue", "second")
assert (ours.queue_pop("queue"), ours.queue_len("queue")) == (b"first", 1)
ours.barrier("everyone", 1)
try:
    ours.wait(["absent"], timedelta(milliseconds=50))
    raise AssertionError("the wait should have timed out")
except DistStoreError:
    assert ours.get("a") == b"15"

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
theirs = TCPStore(
    "127.0.0.1",
    port,
    is_master=True,
    master_listen_fd=listener.detach(),
    use_libuv=os.environ["USE_LIBUV"] == "1",
)
theirs.set("greeting", "hello")
theirs.add("count", 5)
ours.set("their_port", str(port))
ours.wait(["done"])
assert (theirs.get("reply"), theirs.get("claim")) == (b"bye", b"rust")
