import asyncio
import time

from starlette.responses import Response

from handrail.server.listener import HttpListener
from handrail.server.port import Port


def test_an_idle_connection_outlasts_a_load_balancers():
    async def status_of_a_request(reader, writer):
        writer.write(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
        return (await reader.readuntil(b"\r\n\r\n")).split()[1]

    async def ask_twice():
        port = Port("127.0.0.1", 0, host_flag="--host", number_flag="--port")
        port.bind()
        listener = HttpListener(port, Response())
        await listener.open()
        serving = asyncio.create_task(listener.serve())
        reader, writer = await asyncio.open_connection(*port.socket.getsockname())
        try:
            first = await status_of_a_request(reader, writer)
            asyncio.get_running_loop().time = lambda: time.monotonic() + 600
            await asyncio.sleep(0.001)  # a timer that is due after every one that the jump has passed
            return first, await status_of_a_request(reader, writer)
        finally:
            writer.close()
            listener.drain()
            await serving

    assert asyncio.run(ask_twice()) == (b"200", b"200")
