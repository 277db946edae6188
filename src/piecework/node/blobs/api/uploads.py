"""Classifies uploaders for the limits, and parses an upload straight to disk."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial
from typing import IO

from starlette.datastructures import Headers
from starlette.formparsers import MultiPartParser

from piecework.chain.errors import ChainError
from piecework.chain.registries.contracts import Contracts
from piecework.node.auth.callers import Callers
from piecework.node.blobs import usage
from piecework.node.blobs.quota.limits import PendingUpload, StorageQuotas
from piecework.node.db.database import Database
from piecework.node.index_view import IndexView
from piecework.node.market import job_queries
from piecework.node.settings import NodeSettings

FORM_OVERHEAD = 64 * 2**10
_BALANCE_SECS = 5


@dataclass(frozen=True)
class Uploaders:
    """Finds which storage limits apply to a wallet."""

    database: Database
    index: IndexView
    contracts: Contracts
    callers: Callers
    quotas: StorageQuotas
    settings: NodeSettings
    decimals: int

    async def is_funded(self, wallet: str) -> bool:
        """Return whether it is a provider's, or holds or has prepaid a hundredth of a token."""
        if self.index.catalog.provider_of(wallet) is not None:
            return True
        try:
            async with (
                self.callers.limits.reading_chain(2, partial(self.callers.of_wallet, wallet)),
                asyncio.timeout(_BALANCE_SECS),
            ):
                for contract in (self.contracts.usdc, self.contracts.job_registry):
                    if 100 * await contract.read("balanceOf", wallet) >= 10**self.decimals:
                        return True
        except (ChainError, TimeoutError):
            pass
        return False

    async def pending_upload(self, wallet: str, size: int) -> PendingUpload:
        caller = await self.callers.of_wallet(wallet)
        has_paid = caller.has_paid or caller.is_provider
        funded = await self.is_funded(wallet)
        return PendingUpload(wallet, size, funded, await self._may_be_a_result(wallet), has_paid)

    async def _may_be_a_result(self, wallet: str) -> bool:
        """Return whether a provider is within its extra allowance of one file for each claim."""
        if (provider := self.index.catalog.provider_of(wallet)) is None:
            return False
        claims = (await self.database.read(job_queries.active_jobs))[provider.id]
        unused = (await self.database.read(usage.usage_of, wallet))[wallet].unnamed
        limits = self.settings
        return (
            claims > 0
            and len(self.quotas.uploads_of(wallet)) < limits.max_wallet_uploads + claims
            and unused < limits.max_wallet_unused_bytes + claims * limits.max_file_bytes
        )


class FormOnDisk(MultiPartParser):
    """A form parser that spools to our scratch folder, since the system's is often in memory."""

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
