"""Where alerts go: a service of Apprise's, with a file that says what it has been told."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from apprise import Apprise, NotifyFormat

from piecework.client.automations.alerts import Alert, AlertRecord
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.text import safe
from piecework.runtime.files import write_atomically
from piecework.runtime.state import lock_folder


class WatchStateError(PieceworkError):
    """The record of what was sent cannot be used."""


@dataclass
class Recipient:
    """A destination of alerts. `send` returns whether one arrived, and `path` keeps the record."""

    name: str
    send: Callable[[Alert], bool]
    path: Path | None = None
    record: AlertRecord = field(default_factory=AlertRecord)

    def keep(self, record: AlertRecord) -> None:
        if record != self.record and self.path is not None:
            write_atomically(self.path, record.model_dump_json())
        self.record = record

    async def deliver(self) -> bool:
        """Send what waits, in order, and return whether it all arrived."""
        while unsent := self.record.unsent:
            if not await asyncio.to_thread(self.send, unsent[0]):
                return False
            # More may have been added meanwhile.
            self.keep(self.record.model_copy(update={"unsent": self.record.unsent[1:]}))
        return True


@contextmanager
def notified(url: str, number: int, folder: Path, subject: str) -> Iterator[Recipient]:
    """Yield the recipient at an Apprise URL, which has one record for each `subject`.

    The URL is a secret, so messages name it by its `number`, and files by its hash.
    """
    # Apprise logs URLs with only a part of them hidden, and the bodies of responses.
    # Its HTTP library logs their paths, where most services have the secret.
    for library in ("apprise", "urllib3"):
        logging.getLogger(library).propagate = False
    name, services = f"notify URL {number}", Apprise()
    if not services.add([url.strip()]):
        raise InvalidInput(
            f"Apprise cannot use {name}. It takes such URLs as slack://A/B/C, "
            "mailtos://user:password@example.com and json://host/path."
        )

    def send(alert: Alert) -> bool:
        # Some services drop the title, so the body repeats it.
        title, body = safe(alert.title, keep=""), safe(alert.text, keep="")
        return bool(services.notify(body, title, alert.level, body_format=NotifyFormat.TEXT))

    own = folder / hashlib.sha256(f"{subject} {url.strip()}".encode()).hexdigest()[:32]
    in_use = WatchStateError(f"Another `watch` sends these automations' alerts to {name}.")
    with lock_folder(own, if_held=in_use):
        path = own / "alerts.json"
        # After damage, an alert may be repeated, which is better than none.
        saved = path.exists() and AlertRecord.parse(path.read_bytes(), path, WatchStateError)
        yield Recipient(name, send, path, saved or AlertRecord())
