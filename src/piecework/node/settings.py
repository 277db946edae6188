"""What an operator can tune. Each field is also an environment variable: `PIECEWORK_<NAME>`."""

import re
import time
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt, field_validator
from pydantic_core import from_json

from piecework.protocol.wire.discovery import ModelHints
from piecework.runtime.settings import Settings


class NodeSettings(Settings):
    # A blank PIECEWORK_DATABASE must be an error, and not a new, empty database.
    verbatim = True

    database: str | None = Field(default=None, repr=False)
    """The database, as `sqlite:///PATH` or a PostgreSQL URL in libpq's form. The default is
    `DIR/node/node.db`."""
    blobs: str | None = None
    """The store for uploads and for blobs over 32 KiB: a folder, or `s3://BUCKET/PREFIX`. The
    default is `DIR/node/blobs`."""
    adopt_blobs: bool = False
    """Set it for one start to pair this database with this blob store, and let it delete files
    there."""
    s3_timeout_secs: PositiveFloat = 10
    """How long one S3 request may take. Files are uploaded in parts of 5 MiB."""
    escrow: bool = True
    """Whether to hold the escrow key, to which open orders are sealed. Without it the node can read
    no task. It has no bearing on money."""
    escrow_key_days: PositiveInt = 30
    """The age at which the escrow key is replaced. A retired key is kept for 51 hours, which covers
    a client's cache, an order's wait and its SLA, and is then destroyed."""
    model_hints: dict[str, ModelHints] = Field(default={})
    """JSON that gives a `modality` and a `params_schema` by model name, for VORQ's packages."""
    max_file_bytes: PositiveInt = 200 * 2**20
    """The largest upload."""
    max_stored_bytes: PositiveInt = 2**40
    """The limit on all blobs (`503 storage_full`). Each blob counts as at least 1 KiB."""
    max_wallet_stored_bytes: PositiveInt = 128 * 2**30
    """The limit on one wallet's blobs (`429 wallet_storage_full`)."""
    max_wallet_unpaid_bytes: PositiveInt = 8 * 2**30
    """What a wallet may store beyond what it has paid for, results included (`429
    wallet_storage_full`)."""
    stored_bytes_per_token: PositiveInt = 2**30
    """The storage that each whole token paid for settled jobs covers, for the retention."""
    max_unused_bytes: PositiveInt = 64 * 2**30
    """The limit on blobs that no job names yet (`429 too_many_unused_uploads`). It does not stop
    inline orders."""
    max_wallet_unused_bytes: PositiveInt = 8 * 2**30
    """One wallet's limit on blobs that no job names yet."""
    max_uploads: PositiveInt = 256
    """Concurrent uploads in each process (`429 too_many_uploads`)."""
    max_wallet_uploads: PositiveInt = 32
    """One wallet's concurrent uploads in each process."""
    max_scratch_bytes: PositiveInt = 32 * 2**30
    """The declared size of all concurrent uploads in each process."""
    min_free_disk_bytes: PositiveInt = 2**30
    """The space that stays free on the disk of `DIR/node/incoming`, through which uploads pass."""
    max_open_orders: PositiveInt = 10_000
    """One wallet's unclaimed orders (`429 too_many_open_orders`)."""
    max_queued_ops: PositiveInt = 50_000
    """Operations that may wait to be relayed (`503 relay_queue_full`). Settles, hand-backs, and
    channels' claims and exits are exempt."""
    max_unpaid_gas: PositiveInt = 1_000_000_000
    """The sponsored gas of all wallets over 24 hours (`429 gas_budget`). It also limits the daily
    loss on jobs, and the waste on payments that fail in their block, each in gas."""
    max_wallet_unpaid_gas: PositiveInt = 300_000_000
    """One wallet's sponsored gas over 24 hours (`429 wallet_gas_budget`). The default admits 1,200
    unclaimed orders, or about 2,000 in full batches."""
    coin_price: Annotated[Decimal, Field(gt=0, lt=10**30)] | None = None
    """The price of the native currency, in whole tokens. Unset, the node assumes 5,000, or next to
    nothing on chain 31337."""
    max_daily_loss: Annotated[Decimal, Field(ge=0, lt=10**30)] | None = None
    """The most, in whole tokens, that jobs' and channels' gas may cost beyond their fees in a day
    (`503 gas_fee_too_low`). The default is 250 on Ethereum or with a price for the native currency.
    Otherwise only the limit in gas applies."""
    max_connections: Annotated[int, Field(ge=32)] = 8192
    """Connections to each process. One more closes the connection that has kept the node waiting
    longest. The limits on waits, writes, lookups and listings are fractions of it. The node raises
    its open-file limit to twice this plus 256, and takes fewer connections if it cannot: 384 under
    a limit of 1,024."""
    max_sessions: PositiveInt = 1024
    """Channel sessions that each process forwards to workers (`429 too_many_sessions`), and at most
    an eighth of its connections, in which case the next two shrink in proportion. A session carries
    any number of calls."""
    max_provider_sessions: PositiveInt = 512
    """The sessions to one provider, in each process."""
    max_address_sessions: PositiveInt = 128
    """The sessions from one client address, in each process. Behind a proxy on another machine,
    name it in `FORWARDED_ALLOW_IPS`."""
    session_handshake_secs: PositiveFloat = 10
    """How long a worker may take to answer a client, and the two to exchange keys."""
    session_idle_secs: PositiveFloat = 3600
    """How long a forwarded session may carry nothing, also while a model works."""
    process_url: Annotated[str, Field(pattern=r"^https?://\S+$", max_length=2048)] | None = None
    """A URL at which workers reach this very process. Without one they dial the node's URL until
    the load balancer picks the process that has their client."""
    explorer_url: Annotated[str, Field(pattern=r"^https?://[^\s?#@]+$", max_length=200)] | None = (
        None
    )
    """A block explorer, such as `https://basescan.org`. The dashboard links to its `/tx/HASH` and
    `/address/ADDRESS`."""
    max_rpc_rate: PositiveFloat = 20
    """RPC calls a second that each process makes for callers (`429 rpc_rate`), in bursts of 500
    seconds' worth. Paying wallets get as many again. Calls for operations that are mined do not
    count."""
    retention_days: PositiveInt = 30
    """How long blobs are kept after their last use, by the wall clock."""
    unpaid_retention_days: PositiveInt = 1
    """How long an unpaid blob is kept after it was last stored or named."""
    # Callers wait 900 s, and one who gets a 504 does not learn the outcome, so this is long.
    receipt_timeout_secs: PositiveFloat = 600
    """How long a write waits for its block before the response is `504`."""
    lease_secs: Annotated[float, Field(ge=2, le=600)] = 6
    """How long the leader may be silent before another process takes over, from 2 to 600. It renews
    the lease twice a second, by the database's clock."""
    drain_delay_secs: Annotated[float, Field(ge=0, le=600)] = 0
    """How long the node keeps serving after SIGTERM, so that a load balancer sees it turn
    unready."""
    drain_secs: Annotated[float, Field(ge=0, le=600)] = 20
    """How long a stopping node waits for writes to be mined. The rest get `504` and stay queued."""

    def retain_until(self) -> int:
        """Return the Unix time at which the retention of something that finishes now ends."""
        return int(time.time()) + self.retention_days * 86_400

    @field_validator("coin_price", "process_url", "explorer_url", mode="before")
    @classmethod
    def _empty_is_unset(cls, value: Any) -> Any:
        return None if value == "" else value

    @field_validator("database")
    @classmethod
    def _is_a_database(cls, url: str | None) -> str | None:
        if url is not None and not re.match("sqlite:///(?!:memory:).|postgres(ql)?://", url):
            raise ValueError(
                "the database must be a file, given as sqlite:///PATH, "
                "or a server, given as postgresql://USER@HOST/NAME"
            )
        return url

    @field_validator("model_hints", mode="before")
    @classmethod
    def _is_json(cls, hints: Any) -> Any:
        try:
            return from_json(hints, allow_inf_nan=False) if isinstance(hints, str) else hints
        except ValueError as error:
            raise ValueError(f"it is not JSON: {error}") from None

    @field_validator("blobs", mode="before")
    @classmethod
    def _is_a_folder_or_a_bucket(cls, location: Any) -> Any:
        if not isinstance(location, str | Path):
            return location
        location = str(location).removeprefix("file://")
        if re.fullmatch(r"s3://\w[\w.-]*(/\w[\w.=-]*)*/?", location, re.ASCII):
            return location.removesuffix("/")
        if "://" in location:
            raise ValueError(
                "the blobs must be in a folder, given as PATH or file://PATH, or in a bucket, "
                "given as s3://BUCKET/PREFIX with its credentials in the AWS_* variables"
            )
        return location
