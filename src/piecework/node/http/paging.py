"""The `limit` and `offset` parameters of a listing."""

from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Query

T = TypeVar("T")

DEFAULT_PAGE = 100


@dataclass(frozen=True)
class Page:
    """The part of a listing that a request asks for."""

    limit: int | None
    offset: int

    @property
    def size(self) -> int:
        return self.limit or DEFAULT_PAGE

    def of(self, items: list[T]) -> list[T]:
        return items[self.offset : self.offset + self.size]


async def _page(
    limit: Annotated[int | None, Query(ge=1, le=1000)] = None,
    offset: Annotated[int, Query(ge=0, le=1_000_000)] = 0,
) -> Page:
    return Page(limit, offset)


Paged = Annotated[Page, Depends(_page)]
