"""Runs a command while clients write to and watch an etcd cluster, and notes the longest stall.

usage: stall.py TLS_DIR RESULT_FILE ADDRESS,... COMMAND...

TLS_DIR holds ca.pem, client.pem and client-key.pem. A stall is a time in which no member acknowledges a write;
the longest goes to RESULT_FILE in milliseconds. Fails if the command does, or if an acknowledged write is lost.
"""

import base64
import contextlib
import http.client
import itertools
import json
import ssl
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

CLIENT_PORT = 2379
PATIENCE = 0.25
PAUSE = 0.01
LONGEST_RUN = 600


def encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


class Clients:
    def __init__(self, tls_dir: Path) -> None:
        self.tls = ssl.create_default_context(cafile=tls_dir / "ca.pem")
        self.tls.load_cert_chain(tls_dir / "client.pem", tls_dir / "client-key.pem")
        self.prefix = f"/stall/{time.time_ns()}/"
        self.numbers = itertools.count()
        self.acknowledged: list[tuple[float, str]] = []
        self.ended = threading.Event()

    def connect(self, address: str, timeout: float) -> contextlib.closing[http.client.HTTPSConnection]:
        return contextlib.closing(http.client.HTTPSConnection(address, CLIENT_PORT, timeout=timeout, context=self.tls))

    def write(self, address: str) -> None:
        with self.connect(address, PATIENCE) as link:
            while not self.ended.wait(PAUSE):
                key = encoded(f"{self.prefix}{next(self.numbers)}")
                link.request("POST", "/v3/kv/put", json.dumps({"key": key}))
                reply = link.getresponse()
                if reply.read() and reply.status == 200:
                    self.acknowledged.append((time.monotonic(), key))

    def watch(self, address: str) -> None:
        with self.connect(address, LONGEST_RUN) as link:
            link.request("POST", "/v3/watch", json.dumps({"create_request": {"key": encoded(self.prefix)}}))
            link.getresponse().read()

    def keep_up(self, work: Callable[[str], None], address: str) -> None:
        while not self.ended.wait(PAUSE):
            with contextlib.suppress(OSError, http.client.HTTPException):
                work(address)

    def await_write(self) -> None:
        before, deadline = len(self.acknowledged), time.monotonic() + 30
        while len(self.acknowledged) == before:
            if time.monotonic() > deadline:
                sys.exit("error: the cluster takes no writes")
            time.sleep(PAUSE)

    def stored_keys(self, address: str) -> set[str]:
        everything = {"key": encoded(self.prefix), "range_end": encoded(self.prefix + "~"), "keys_only": True}
        with self.connect(address, 30) as link:
            link.request("POST", "/v3/kv/range", json.dumps(everything))
            return {entry["key"] for entry in json.load(link.getresponse()).get("kvs", [])}


def main(tls_dir: str, result_file: str, address_list: str, *command: str) -> None:
    clients, addresses = Clients(Path(tls_dir)), address_list.split(",")
    for work, address in itertools.product([clients.write, clients.watch], addresses):
        threading.Thread(target=clients.keep_up, args=(work, address), daemon=True).start()
    clients.await_write()
    status = subprocess.run(command, timeout=LONGEST_RUN, check=False).returncode
    clients.await_write()
    clients.ended.set()

    moments, keys = zip(*sorted(clients.acknowledged))
    if lost := set(keys) - clients.stored_keys(addresses[0]):
        sys.exit(f"error: {len(lost)} acknowledged writes are lost")
    longest = max(later - earlier for earlier, later in itertools.pairwise(moments))
    Path(result_file).write_text(f"{longest * 1000:.0f}\n")
    sys.exit(status)


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
