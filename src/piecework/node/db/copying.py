"""Copies one database's rows into another, which may be of the other kind."""

from collections.abc import Callable

from sqlalchemy import Connection, MetaData, delete, func, insert, select

from piecework.node.db.database import allow_long_statements, migrate, revision_of

_ROWS_AT_ONCE = 1000


def copy_tables(target: Connection, source: Connection, progress: Callable[[int], None]) -> None:
    """Give the empty `target` the schema and the rows of `source`, at the same revision."""
    migrate(target, revision_of(source) or "base")
    allow_long_statements(target)
    originals, copies = MetaData(), MetaData()
    originals.reflect(source)
    copies.reflect(target, only=list(originals.tables))
    for original in originals.sorted_tables:
        table = copies.tables[original.name]
        target.execute(delete(table))
        for rows in source.execute(select(original)).mappings().partitions(_ROWS_AT_ONCE):
            target.execute(insert(table), [dict(row) for row in rows])
            progress(len(rows))
        if target.dialect.name == "postgresql":
            if (serial := table.autoincrement_column) is not None:
                sequence = func.pg_get_serial_sequence(table.name, serial.name)
                target.execute(select(func.setval(sequence, func.max(serial))))
            # Until the server has statistics, it plans as if the table were still empty.
            target.exec_driver_sql(f'ANALYZE "{table.name}"')
