"""Relays SSH to hosts as a slow link would, until it is ended.

usage: delay.py MILLISECONDS ADDRESS...

A host at 10.A.B.C is offered at 127.A.B.C, port 2222. MILLISECONDS is the time of a round trip.
"""

import asyncio
import contextlib
import functools
import sys
import time

PORT = 2222


async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def receive() -> None:
        with contextlib.suppress(OSError):
            while data := await source.read(1 << 18):
                in_flight.put_nowait((time.monotonic() + delay, data))
        in_flight.put_nowait((time.monotonic() + delay, b""))

    async def deliver() -> None:
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while True:
                due, data = await in_flight.get()
                await asyncio.sleep(due - time.monotonic())
                if not data:
                    return
                sink.write(data)
                await sink.drain()

    await asyncio.gather(receive(), deliver())


async def relay(address: str, round_trip: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # TCP's own handshake.
    await asyncio.sleep(round_trip)
    host_reader, host_writer = await asyncio.open_connection(address, 22)
    await asyncio.gather(carry(reader, host_writer, round_trip / 2), carry(host_reader, writer, round_trip / 2))


async def main(milliseconds: str, *addresses: str) -> None:
    for address in addresses:
        serve = functools.partial(relay, address, int(milliseconds) / 1000)
        await asyncio.start_server(serve, "127." + address.partition(".")[2], PORT)
    await asyncio.Event().wait()


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
