"""The key-value server through which Paddle's workers find each other. Paddle's own listens on every interface."""

import contextlib
import socketserver
import struct
import threading

ADD, GET, CHECK, SET, WAIT = range(5)
STOP_WAIT, READY, NOT_READY = 1, 2, 3


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        values, changed = self.server.values, self.server.changed
        while header := self.rfile.read(4):
            (command,), key = struct.unpack("i", header), self.sized()
            argument = self.sized() if command == SET else self.number() if command == ADD else None
            with changed:
                if command == ADD:
                    values[key] = str(int(values.get(key, 0)) + argument).encode()
                    self.wfile.write(struct.pack("q", int(values[key])))
                elif command == SET:
                    values[key] = argument
                elif command == GET:
                    self.wfile.write(struct.pack("q", len(values[key])) + values[key])
                elif command == CHECK:
                    self.wfile.write(struct.pack("i", READY if key in values else NOT_READY))
                else:
                    changed.wait_for(lambda key=key: key in values)
                    self.wfile.write(struct.pack("i", STOP_WAIT))
                changed.notify_all()

    def number(self):
        return struct.unpack("q", self.rfile.read(8))[0]

    def sized(self):
        return self.rfile.read(self.number())


@contextlib.contextmanager
def serving():
    """Yields the port."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.values, server.changed = True, {}, threading.Condition()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
