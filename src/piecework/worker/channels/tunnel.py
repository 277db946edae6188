"""Reaches clients through the node, for a worker that has no public address."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import aiohttp
from yarl import URL

from piecework.channels.session import HANDSHAKE_SECS, Disconnected, Socket
from piecework.channels.sockets import DialledSocket, dial
from piecework.nodeapi import NodeClient
from piecework.nodeapi.http import session_for
from piecework.protocol.errors import PieceworkError
from piecework.runtime.retry import Backoff

log = logging.getLogger("piecework.worker")

MAX_DIALLING = 256
_TOKEN_BYTES = 32
_MISDIRECTED = 421
_RECONNECTS = Backoff(longest=2)


class TunnelClient:
    """Holds the control socket, and dials the node again for each client that it announces."""

    def __init__(self, node: NodeClient, serve: Callable[[Socket], Awaitable[None]]) -> None:
        self.is_connected = False
        self.has_tried = asyncio.Event()
        self._node = node
        self._serve = serve
        self._http = session_for(URL(node.url))
        self._dialling = 0

    async def close(self) -> None:
        await self._http.close()

    async def run(self, sessions: asyncio.TaskGroup) -> None:
        """Stay connected until cancelled. The sessions outlive the control socket."""
        failures = 0
        while True:
            try:
                control = await self._connect()
                if failures:
                    log.info("The tunnel to the node is open again.")
                failures, self.is_connected = 0, True
                self.has_tried.set()
                await self._listen(control, sessions)
            except PieceworkError as error:
                if failures == 0:
                    log.warning("The tunnel to the node is closed, and will be retried: %s", error)
            finally:
                self.is_connected = False
                self.has_tried.set()
            failures += 1
            await asyncio.sleep(_RECONNECTS.jittered(failures))

    async def _connect(self) -> DialledSocket:
        # The polls for jobs replace a session that the node no longer knows.
        headers = {"authorization": f"Bearer {(await self._node.session()).token}"}
        try:
            async with asyncio.timeout(HANDSHAKE_SECS):
                return await dial(self._http, f"{self._node.url}/v1/tunnel", headers)
        except aiohttp.WSServerHandshakeError as error:
            raise Disconnected(f"The node answered with status {error.status}.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Disconnected(f"The connection failed ({type(error).__name__}).") from None

    async def _listen(self, control: DialledSocket, sessions: asyncio.TaskGroup) -> None:
        try:
            while True:
                invitation = await control.receive()
                if self._dialling < MAX_DIALLING:
                    self._dialling += 1
                    sessions.create_task(self._answer(invitation))
        finally:
            await control.close()

    async def _answer(self, invitation: bytes) -> None:
        try:
            token, process_url = invitation[:_TOKEN_BYTES], invitation[_TOKEN_BYTES:].decode()
            url = f"{process_url.rstrip('/') or self._node.url}/v1/tunnel/{token.hex()}"
            async with asyncio.timeout(HANDSHAKE_SECS):
                socket = await self._dial_until_found(url)
        except (aiohttp.ClientError, OSError, ValueError, PieceworkError) as error:
            log.debug("A client was not reached through the node: %s.", type(error).__name__)
            return
        finally:
            self._dialling -= 1
        await self._serve(socket)

    async def _dial_until_found(self, url: str) -> DialledSocket:
        """Dial until a load balancer picks the process that holds the client."""
        delays = Backoff(first=0.002, longest=0.1).delays()
        while True:
            try:
                return await dial(self._http, url)
            except aiohttp.WSServerHandshakeError as error:
                if error.status != _MISDIRECTED:
                    raise
            await asyncio.sleep(next(delays))
