"""Run under `unshare`: two workers in a network of loopback alone. TensorFlow's server listens on every interface."""

import fcntl
import socket
import struct
import sys
from pathlib import Path

from distributed_workers import start

SET_FLAGS, UP_AND_RUNNING = 0x8914, 0x41

assert [name for _, name in socket.if_nameindex()] == ["lo"]
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sh14x", b"lo", UP_AND_RUNNING))
start(sys.argv[1], Path(sys.argv[2]), [{}, {}])
