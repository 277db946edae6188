"""Who is uploading, as the limits see it, and a form whose file goes straight to disk."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import IO

from starlette.datastructures import Headers
from starlette.formparsers import MultiPartParser

from piecework.chain.rpc.client import ChainError
from piecework.node.app import Node
from piecework.node.blobs import usage
from piecework.node.blobs.quota.limits import PendingUpload
from piecework.node.market import job_queries

FORM_OVERHEAD = 64 * 2**10
_BALANCE_SECS = 5


async def is_funded(node: Node, wallet: str) -> bool:
    """Whether it has a hundredth of a token, in its wallet or prepaid, or is a provider's."""
    if node.catalog.provider_of(wallet) is not None:
        return True
    try:
        async with (
            node.limits.reading_chain(2, partial(node.caller, wallet)),
            asyncio.timeout(_BALANCE_SECS),
        ):
            for contract in (node.contracts.usdc, node.contracts.job_registry):
                if 100 * await contract.read("balanceOf", wallet) >= 10**node.decimals:
                    return True
    except (ChainError, TimeoutError):
        pass
    return False


async def arrival_of(node: Node, wallet: str, size: int) -> PendingUpload:
    caller = await node.caller(wallet)
    has_paid = caller.has_paid or caller.is_provider
    funded = await is_funded(node, wallet)
    return PendingUpload(wallet, size, funded, await _may_be_a_result(node, wallet), has_paid)


async def _may_be_a_result(node: Node, wallet: str) -> bool:
    """Beyond a wallet's own limits, a provider has room for one file for each job it holds."""
    if (provider := node.catalog.provider_of(wallet)) is None:
        return False
    claims = (await node.database.read(job_queries.active_jobs))[provider.id]
    unused = (await node.database.read(usage.usage_of, wallet))[wallet].unnamed
    limits = node.settings
    return (
        claims > 0
        and len(node.blobs.room.arrivals_of(wallet)) < limits.max_wallet_uploads + claims
        and unused < limits.max_wallet_unused_bytes + claims * limits.max_file_bytes
    )


class FormOnDisk(MultiPartParser):
    """The parser would spool to the system's temporary folder, which is often in memory."""

    def __init__(
        self, headers: Headers, stream: AsyncGenerator[bytes], scratch: Callable[[], IO[bytes]]
    ) -> None:
        super().__init__(headers, stream, max_files=1, max_fields=16, max_part_size=FORM_OVERHEAD)
        self._scratch = scratch

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        if (upload := self._current_part.file) is not None:
            upload.file.close()
            upload.file = self._scratch()  # type: ignore[assignment]
            self._files_to_close_on_error.append(upload.file)  # type: ignore[arg-type]
