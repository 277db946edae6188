"""The limits on stored bytes and on uploads.

Wallets are free, so all those without funds share a quarter of each limit. A cent is nearly free,
so the last quarter is for bytes that payments cover. Small orders may use half of that quarter.
"""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from piecework.node.blobs.blob_queries import UNSETTLED, NewBlob
from piecework.node.blobs.usage import ALL, MIN_CHARGED_BYTES, UNFUNDED, Usage
from piecework.node.errors import ApiError, api_error
from piecework.node.settings import NodeSettings

_UNFUNDED_SHARE = 4
# How many eighths of the store each kind of blob must leave free. For each it must also leave half
# of the least free disk again.
_PAID, _SMALL, _UNPAID = 0, 1, 2
_FUND_IT = " Wallets without tokens get less room: fund this one."


@dataclass(frozen=True, eq=False)
class PendingUpload:
    """An upload that is under way."""

    wallet: str
    size: int
    funded: bool
    exempt: bool = False
    has_paid: bool = True

    def offer(
        self, cid: str, file: IO[bytes] | None, size: int, *, exempt: bool = False
    ) -> NewBlob:
        return NewBlob(cid, file, self.wallet, self.funded, exempt, size)


class StorageQuotas:
    def __init__(self, folder: Path, settings: NodeSettings) -> None:
        self.folder = folder
        self._settings = settings
        self._arrivals: set[PendingUpload] = set()

    @property
    def uploads(self) -> int:
        return len(self._arrivals)

    @property
    def scratch_bytes(self) -> int:
        return sum(arrival.size for arrival in self._arrivals)

    def free_disk(self) -> int:
        try:
            return shutil.disk_usage(self.folder).free
        except OSError:
            return 0

    def scratch(self) -> IO[bytes]:
        """A file that vanishes when it is closed, or when the process dies."""
        return tempfile.TemporaryFile(dir=self.folder)

    def uploads_of(self, wallet: str) -> list[PendingUpload]:
        return [arrival for arrival in self._arrivals if arrival.wallet == wallet]

    @contextmanager
    def receiving(
        self, arrival: PendingUpload, usage: Mapping[str, Usage], credit: int = 0
    ) -> Iterator[None]:
        """Raises a `ApiError` before a byte is read."""
        if refused := self.objection_to(arrival, usage, credit):
            raise refused
        self._arrivals.add(arrival)
        try:
            yield
        finally:
            self._arrivals.remove(arrival)

    def objection_to(
        self, arrival: PendingUpload, usage: Mapping[str, Usage], credit: int
    ) -> ApiError | None:
        if arrival.exempt:
            return None
        # Each upload under way may yet be on this disk twice: as scratch, and stored.
        free = self.free_disk() - 2 * self.scratch_bytes - arrival.size
        offer = arrival.offer("", None, arrival.size)
        return self._crowding(arrival) or self.objection(offer, usage, free, credit)

    def is_full(self, everyone: Usage, free: int) -> bool:
        """Returns whether even the smallest order of a paying wallet would be refused."""
        return not self._fits(everyone.stored + MIN_CHARGED_BYTES, free - MIN_CHARGED_BYTES, _PAID)

    def objection(
        self, offer: NewBlob, usage: Mapping[str, Usage], free: int, credit: int
    ) -> ApiError | None:
        """`credit` is how many bytes the wallet has paid for, beside its results."""
        limits, size = self._settings, max(offer.size, MIN_CHARGED_BYTES)
        own, everyone = usage[offer.wallet], usage[ALL]
        if offer.wallet.startswith(UNSETTLED):
            is_hoarding = own.unnamed > limits.max_wallet_unused_bytes + limits.max_file_bytes
            return _too_much_unused("This provider") if is_hoarding else None
        if offer.exempt:
            return None
        if own.stored + size > limits.max_wallet_stored_bytes:
            message = (
                f"This wallet may store {limits.max_wallet_stored_bytes:,} bytes here, and has "
                f"{own.stored:,}. Wait for their retention to end, or ask the node's operator."
            )
            return api_error(429, "rate_limit_exceeded", message, "wallet_storage_full")
        if (unpaid := own.stored + size - credit) > limits.max_wallet_unpaid_bytes:
            message = (
                f"This wallet would store {unpaid:,} bytes more than its jobs have paid for, and "
                f"the limit is {limits.max_wallet_unpaid_bytes:,}. Each token paid adds "
                f"{limits.stored_bytes_per_token:,}. Let its open jobs end, or ask the operator."
            )
            return api_error(429, "rate_limit_exceeded", message, "wallet_storage_full")
        is_paid = unpaid <= 0
        kept_free = _PAID if is_paid else _SMALL if offer.is_small else _UNPAID
        if not self._fits(everyone.stored + size, free - size, kept_free):
            return _full()
        if not offer.funded:
            share = min(limits.max_stored_bytes, limits.max_unused_bytes) // _UNFUNDED_SHARE
            if (
                usage[UNFUNDED].stored + size > share
                or free - size < 2 * limits.min_free_disk_bytes
            ):
                return _full(_FUND_IT)
        if own.unnamed + size > limits.max_wallet_unused_bytes:
            return _too_much_unused("This wallet")
        # What comes inline comes with its job, so other wallets' uploads must not keep it out.
        is_upload = not isinstance(offer.content, bytes)
        if is_upload and everyone.unnamed + size > _open_part(limits.max_unused_bytes, is_paid):
            return _too_much_unused("The node")
        return None

    def _fits(self, stored: int, free: int, eighths: int) -> bool:
        most, least = self._settings.max_stored_bytes, self._settings.min_free_disk_bytes
        return stored <= most - most * eighths // 8 and free >= least + least * eighths // 2

    def _crowding(self, new: PendingUpload) -> ApiError | None:
        limits = self._settings
        if len(self.uploads_of(new.wallet)) >= limits.max_wallet_uploads:
            return _crowded(f"A wallet may have {limits.max_wallet_uploads} uploads under way.")
        if self._overflows(self._arrivals, new, 1):
            return _crowded("The node has too many uploads under way.")
        unfunded = {arrival for arrival in self._arrivals if not arrival.funded}
        if not new.funded and self._overflows(unfunded, new, _UNFUNDED_SHARE):
            return _crowded(f"The node has too many uploads under way.{_FUND_IT}")
        return None

    def _overflows(self, others: set[PendingUpload], new: PendingUpload, share: int) -> bool:
        size = sum(arrival.size for arrival in others) + new.size
        most, room = (
            min(limit // share, _open_part(limit, new.has_paid))
            for limit in (self._settings.max_uploads, self._settings.max_scratch_bytes)
        )
        return len(others) >= most or size > room


def _open_part(limit: int, has_paid: bool) -> int:
    return limit if has_paid else limit - limit // 4


def _full(advice: str = " Try again later, or tell its operator.") -> ApiError:
    message = f"The node has no room for the payload.{advice}"
    return api_error(503, "pinner_unavailable", message, "storage_full")


def _too_much_unused(who: str) -> ApiError:
    message = f"{who} has too many bytes that no job names yet. They are dropped after 300 s."
    return api_error(429, "busy", message, "too_many_unused_uploads")


def _crowded(message: str) -> ApiError:
    return api_error(429, "busy", f"{message} Try again shortly.", "too_many_uploads")
