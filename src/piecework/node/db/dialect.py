"""Makes PostgreSQL's columns hold what SQLite's do, so that one schema and one query serve both."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Dialect, Integer, String
from sqlalchemy.dialects.postgresql.base import PGDDLCompiler, PGTypeCompiler
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg


class _AnyText(String):
    """Text that may hold NUL, which PostgreSQL rejects: 0 is stored as 1 1, and 1 as 1 2."""

    render_bind_cast = True

    # The escaping keeps the sort order.
    def bind_processor(self, dialect: Dialect) -> Callable[[Any], Any]:
        return lambda text: text and text.replace("\1", "\1\2").replace("\0", "\1\1")

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], Any]:
        return lambda text: text and text.replace("\1\1", "\0").replace("\1\2", "\1")


class _AnyInteger(Integer):
    """An integer parameter, such as an offset, that is not cast to 32 bits."""


class _Types(PGTypeCompiler):
    def visit_text(self, type_: Any, **options: Any) -> str:
        # Amounts and ids must sort byte by byte, whatever the database's language.
        return 'TEXT COLLATE "C"'

    def visit_integer(self, type_: Any, **options: Any) -> str:
        return "BIGINT"


class _Tables(PGDDLCompiler):
    def get_column_specification(self, column: Any, **options: Any) -> str:
        written: str = super().get_column_specification(column, **options)  # type: ignore[no-untyped-call]
        return written.replace(" SERIAL", " BIGSERIAL")


class LikeSqlite(PGDialect_psycopg):
    supports_statement_cache = True
    ddl_compiler = _Tables
    type_compiler_cls = _Types
    colspecs = {**PGDialect_psycopg.colspecs, String: _AnyText, Integer: _AnyInteger}  # noqa: RUF012
