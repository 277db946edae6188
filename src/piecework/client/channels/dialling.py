"""Opens sessions with providers. A provider's own URL must lead to a public address."""

import asyncio
import errno
import ipaddress
import socket

import aiohttp
from yarl import URL

from piecework.channels.session import HANDSHAKE_SECS, Disconnected, Session
from piecework.channels.sockets import dial
from piecework.client.channels.ledger import NodeLedger
from piecework.client.errors import ProviderUnreachable
from piecework.nodeapi.http import session_for
from piecework.protocol.channels.frames import ProtocolError
from piecework.protocol.text import safe

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_NOT_PUBLIC = "not a public address"


def is_public(host: str) -> bool:
    """Return whether an IP address is a public one, as is any IPv4 address that it stands for."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[12:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _public_socket(target: aiohttp.AddrInfoType) -> socket.socket:
    # Every connection starts here with its final address, after any look-up or redirect.
    family, kind, protocol, _, address = target
    if not is_public(str(address[0])):
        raise OSError(errno.EACCES, _NOT_PUBLIC)
    return socket.socket(family, kind, protocol)


class Dialler:
    def __init__(self, node_url: str, ledger: NodeLedger, *, allow_private: bool) -> None:
        self._node_url = URL(node_url.strip())
        self._ledger = ledger
        self._to_node = session_for(self._node_url)
        self._to_providers = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, socket_factory=None if allow_private else _public_socket
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._to_node.close()
        await self._to_providers.close()

    async def connect(self, provider_id: int, url: str | None) -> tuple[Session, str]:
        """Return a session, and the operator that its other end has proved to be."""
        operator = await self._ledger.operator_of(provider_id)
        if url is None:
            base = str(self._node_url.with_user(None).with_query(None)).rstrip("/")
            http, target = self._to_node, f"{base}/v1/providers/{provider_id}/sessions"
        else:
            http, target = self._to_providers, f"{url.rstrip('/')}/v1/sessions"
        try:
            async with asyncio.timeout(HANDSHAKE_SECS):
                link = await dial(http, target)
            try:
                session = await Session.connect(link, self._ledger.domains, provider_id, operator)
            except BaseException:
                await link.close()
                raise
        except (aiohttp.ClientError, OSError, ValueError, Disconnected, ProtocolError) as error:
            way = "through the node" if url is None else "at its URL"
            message = f"Provider {provider_id} cannot be reached {way}. {_cause_of(error)}"
            raise ProviderUnreachable(message) from None
        return session, operator


def _cause_of(error: Exception) -> str:
    if isinstance(error, Disconnected | ProtocolError):
        return safe(str(error))
    if isinstance(error, aiohttp.WSServerHandshakeError):
        return f"The response had status {error.status}."
    cause = getattr(error, "os_error", error)
    if _NOT_PUBLIC in str(cause):
        return "It leads to a loopback or private address, which only the development chain allows."
    return f"The connection failed ({type(cause).__name__})."
