"""Fills an etcd with keys that are laid out like Kubernetes', through its HTTP gateway on loopback.

usage: fill.py PORT WRITES

Each write has a value of 1,850 bytes, and takes 2 KiB of the database. Every key is written four times.
"""

import base64
import http.client
import json
import random
import sys

BATCH = 2000
RESOURCES = ["pods", "secrets", "configmaps", "events", "example.test/widgets"]


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def main(port: int, writes: int) -> None:
    link, value = http.client.HTTPConnection("127.0.0.1", port), encoded(random.Random(1).randbytes(1850))
    for first in range(0, writes, BATCH):
        numbers = (n % (writes // 4) for n in range(first, min(first + BATCH, writes)))
        keys = (f"/registry/{RESOURCES[n % len(RESOURCES)]}/team-{n % 199}/object-{n}" for n in numbers)
        puts = [{"request_put": {"key": encoded(key.encode()), "value": value}} for key in keys]
        link.request("POST", "/v3/kv/txn", json.dumps({"success": puts}))
        reply = link.getresponse()
        said = reply.read()
        if reply.status != 200:
            sys.exit(f"error: {said.decode()}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(int(sys.argv[1]), int(sys.argv[2]))
