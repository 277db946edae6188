"""What an operator can tune. Each field is also an environment variable: `PIECEWORK_<NAME>`."""

import re
import time
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator
from pydantic_core import from_json
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from piecework.protocol.errors import InvalidInput
from piecework.protocol.wire.discovery import ModelHints


class NodeSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PIECEWORK_", frozen=True)

    database: str | None = Field(default=None, repr=False)
    blobs: str | None = None
    adopt_blobs: bool = False
    s3_timeout_secs: PositiveFloat = 10
    escrow: bool = True
    escrow_key_days: PositiveInt = 30
    model_hints: Annotated[dict[str, ModelHints], NoDecode] = {}
    max_file_bytes: PositiveInt = 200 * 2**20
    max_stored_bytes: PositiveInt = 2**40
    max_wallet_stored_bytes: PositiveInt = 128 * 2**30
    max_wallet_unpaid_bytes: PositiveInt = 8 * 2**30
    stored_bytes_per_token: PositiveInt = 2**30
    max_unused_bytes: PositiveInt = 64 * 2**30
    max_wallet_unused_bytes: PositiveInt = 8 * 2**30
    max_uploads: PositiveInt = 256
    max_wallet_uploads: PositiveInt = 32
    max_scratch_bytes: PositiveInt = 32 * 2**30
    min_free_disk_bytes: PositiveInt = 2**30
    max_open_orders: PositiveInt = 10_000
    max_queued_ops: PositiveInt = 50_000
    max_unpaid_gas: PositiveInt = 1_000_000_000
    max_wallet_unpaid_gas: PositiveInt = 300_000_000
    # In whole tokens.
    coin_price: Annotated[Decimal, Field(gt=0, lt=10**30)] | None = None
    max_daily_loss: Annotated[Decimal, Field(ge=0, lt=10**30)] | None = None
    max_connections: Annotated[int, Field(ge=32)] = 8192
    max_rpc_rate: PositiveFloat = 20
    retention_days: PositiveInt = 30
    unpaid_retention_days: PositiveInt = 1
    # Callers wait 900 s, and one who is told 504 does not learn the outcome, so this is long.
    receipt_timeout_secs: PositiveFloat = 600
    lease_secs: Annotated[float, Field(ge=2, le=600)] = 6
    drain_delay_secs: Annotated[float, Field(ge=0, le=600)] = 0
    drain_secs: Annotated[float, Field(ge=0, le=600)] = 20

    def retain_until(self) -> int:
        """When the retention of something that is finished now ends, on the wall's clock."""
        return int(time.time()) + self.retention_days * 86_400

    @classmethod
    def from_environment(cls, **given: Any) -> Self:
        """Values that are given, and not None, win over the environment's."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            name, why = str(fault["loc"][0]), fault["msg"].removeprefix("Value error, ")
            raise InvalidInput(f"The setting PIECEWORK_{name.upper()} is wrong: {why}.") from None

    @field_validator("coin_price", mode="before")
    @classmethod
    def _empty_is_unset(cls, price: Any) -> Any:
        return None if price == "" else price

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
