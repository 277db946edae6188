"""The limits on stored bytes and on uploads.

Wallets are free (Sybil), so all those without funds share a quarter of each limit. A cent is nearly
free, so the last quarter is for bytes that payments cover. Small orders may use half of it.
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
_FUND_IT = " Wallets without tokens get less space: fund this one."


@dataclass(frozen=True, eq=False)
class PendingUpload:
    """An upload that is under way."""

    wallet: str
    size: int
    funded: bool
    exempt: bool = False
    has_paid: bool = True

    def blob(self, cid: str, file: IO[bytes] | None, size: int, *, exempt: bool = False) -> NewBlob:
        return NewBlob(cid, file, self.wallet, self.funded, exempt, size)


class StorageQuotas:
    def __init__(self, folder: Path, settings: NodeSettings) -> None:
        self.folder = folder
        self._settings = settings
        self._uploads: set[PendingUpload] = set()

    @property
    def uploads(self) -> int:
        return len(self._uploads)

    @property
    def scratch_bytes(self) -> int:
        return sum(upload.size for upload in self._uploads)

    def free_disk(self) -> int:
        try:
            return shutil.disk_usage(self.folder).free
        except OSError:
            return 0

    def scratch(self) -> IO[bytes]:
        """Return a file that vanishes when it is closed, or when the process dies."""
        return tempfile.TemporaryFile(dir=self.folder)

    def uploads_of(self, wallet: str) -> list[PendingUpload]:
        return [upload for upload in self._uploads if upload.wallet == wallet]

    @contextmanager
    def receiving(
        self, upload: PendingUpload, usage: Mapping[str, Usage], credit: int = 0
    ) -> Iterator[None]:
        """Count an upload as under way, or raise an `ApiError` before a byte is read."""
        if error := self.check_upload(upload, usage, credit):
            raise error
        self._uploads.add(upload)
        try:
            yield
        finally:
            self._uploads.remove(upload)

    def check_upload(
        self, upload: PendingUpload, usage: Mapping[str, Usage], credit: int
    ) -> ApiError | None:
        if upload.exempt:
            return None
        # Each upload under way may yet be on this disk twice: as scratch, and stored.
        free = self.free_disk() - 2 * self.scratch_bytes - upload.size
        blob = upload.blob("", None, upload.size)
        return self._check_concurrency(upload) or self.check(blob, usage, free, credit)

    def is_full(self, everyone: Usage, free: int) -> bool:
        """Return whether even the smallest order of a paying wallet would be rejected."""
        return not self._fits(everyone.stored + MIN_CHARGED_BYTES, free - MIN_CHARGED_BYTES, _PAID)

    def check(
        self, blob: NewBlob, usage: Mapping[str, Usage], free: int, credit: int
    ) -> ApiError | None:
        """Return the limit's error, if any. `credit` is the bytes paid for, beside results."""
        limits, size = self._settings, max(blob.size, MIN_CHARGED_BYTES)
        own, everyone = usage[blob.wallet], usage[ALL]
        if blob.wallet.startswith(UNSETTLED):
            is_over = own.unnamed > limits.max_wallet_unused_bytes + limits.max_file_bytes
            return _too_much_unused("This provider") if is_over else None
        if blob.exempt:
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
        kept_free = _PAID if is_paid else _SMALL if blob.is_small else _UNPAID
        if not self._fits(everyone.stored + size, free - size, kept_free):
            return _full()
        if not blob.funded:
            share = min(limits.max_stored_bytes, limits.max_unused_bytes) // _UNFUNDED_SHARE
            if (
                usage[UNFUNDED].stored + size > share
                or free - size < 2 * limits.min_free_disk_bytes
            ):
                return _full(_FUND_IT)
        if own.unnamed + size > limits.max_wallet_unused_bytes:
            return _too_much_unused("This wallet")
        # What comes inline comes with its job, so other wallets' uploads must not keep it out.
        is_upload = not isinstance(blob.content, bytes)
        if is_upload and everyone.unnamed + size > _open_part(limits.max_unused_bytes, is_paid):
            return _too_much_unused("The node")
        return None

    def _fits(self, stored: int, free: int, eighths: int) -> bool:
        most, least = self._settings.max_stored_bytes, self._settings.min_free_disk_bytes
        return stored <= most - most * eighths // 8 and free >= least + least * eighths // 2

    def _check_concurrency(self, new: PendingUpload) -> ApiError | None:
        limits = self._settings
        if len(self.uploads_of(new.wallet)) >= limits.max_wallet_uploads:
            return _too_many_uploads(
                f"A wallet may have {limits.max_wallet_uploads} uploads under way."
            )
        if self._overflows(self._uploads, new, 1):
            return _too_many_uploads("The node has too many uploads under way.")
        unfunded = {upload for upload in self._uploads if not upload.funded}
        if not new.funded and self._overflows(unfunded, new, _UNFUNDED_SHARE):
            return _too_many_uploads(f"The node has too many uploads under way.{_FUND_IT}")
        return None

    def _overflows(self, others: set[PendingUpload], new: PendingUpload, share: int) -> bool:
        size = sum(upload.size for upload in others) + new.size
        most, most_bytes = (
            min(limit // share, _open_part(limit, new.has_paid))
            for limit in (self._settings.max_uploads, self._settings.max_scratch_bytes)
        )
        return len(others) >= most or size > most_bytes


def _open_part(limit: int, has_paid: bool) -> int:
    return limit if has_paid else limit - limit // 4


def _full(advice: str = " Try again later, or tell its operator.") -> ApiError:
    message = f"The node has no space for the payload.{advice}"
    return api_error(503, "pinner_unavailable", message, "storage_full")


def _too_much_unused(who: str) -> ApiError:
    message = f"{who} has too many bytes that no job names yet. They are dropped after 300 s."
    return api_error(429, "busy", message, "too_many_unused_uploads")


def _too_many_uploads(message: str) -> ApiError:
    return api_error(429, "busy", f"{message} Try again shortly.", "too_many_uploads")
