"""Fills a node's database with a made-up history of jobs, far faster than a chain could.

A job's terms and fate follow from its age alone, so a short history is the newest part of a long
one and has the same open and claimed jobs. Only ids and hashes are random. The blocks are numbered
above any development chain's, so a node can follow a real chain on top, until its first reorg.
"""

from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, create_engine, text

from piecework.node.db.copying import copy_tables
from piecework.node.db.database import Database, migrate, sqlite_url
from piecework.node.market import totals
from piecework.node.market.tables import jobs

NEWEST_BLOCK = 20_000_000
JOBS_IN_A_BLOCK = 10
SECS_BETWEEN_BLOCKS = 50
OWNERS, PROVIDERS, MODELS = 5_000, 20, 4


def owner(number: int) -> str:
    """Owner 1 has 30% of the jobs, 2 and 3 have 10% each, and the rest share the other half."""
    return f"0x{number:040x}"


# Providers 1 and 2 get 40% and 20% of the work. Models 1 to 4 get 60%, 30%, 9% and 1%.
# Of the older jobs 80% settled, 12% expired while open, 4% were cancelled, 3% were handed back
# and 1% were reclaimed. Each of `a` to `e` is a die with 10,000 sides.
_JOBS = f"""
WITH RECURSIVE ages(age) AS (SELECT :count - 1 UNION ALL SELECT age - 1 FROM ages WHERE age > 0),
mixed AS (SELECT age, (age * 48271 + 11) % 2147483647 AS x FROM ages),
squared AS (SELECT age, x * x % 2147483647 AS x FROM mixed LIMIT -1),
dice AS (
    SELECT age, x % 10000 AS a, x * 16807 % 2147483647 % 10000 AS b,
        x * 69621 % 2147483647 % 10000 AS c, x * 39373 % 2147483647 % 10000 AS d,
        x * 40692 % 2147483647 % 10000 AS e
    FROM squared LIMIT -1
),
terms AS (
    SELECT
        CASE WHEN a < 3000 THEN 1 WHEN a < 5000 THEN 2 + a % 2 ELSE 4 + a % {OWNERS - 3} END AS who,
        CASE WHEN b < 4000 THEN 1 WHEN b < 6000 THEN 2 ELSE 3 + b % {PROVIDERS - 2} END AS provider,
        1 + (c >= 6000) + (c >= 9000) + (c >= 9900) AS model,
        CASE WHEN age < :recent AND d < 2500 THEN 'open'
            WHEN age < :recent AND d < 3750 THEN 'claimed'
            WHEN d < 8000 THEN 'settled' WHEN d < 9200 THEN 'expired'
            WHEN d < 9600 THEN 'cancelled' WHEN d < 9900 THEN 'failed' ELSE 'reclaimed' END AS fate,
        100000 + e % 10 * 10000 AS rate, 100 + e / 10 AS units, e % 7 = 0 AS to_anyone,
        e % 3 = 0 AS prepaid, {NEWEST_BLOCK} - 2 - age / {JOBS_IN_A_BLOCK} AS block,
        :now - (3 + age / {JOBS_IN_A_BLOCK}) * {SECS_BETWEEN_BLOCKS} AS at
    FROM dice LIMIT -1
),
steps AS (
    SELECT *, 30000 + (rate * (units + 4 * 500) + 999999) / 1000000 * 10100 / 10000 AS escrow,
        iif(fate IN ('open', 'expired', 'cancelled'), NULL, block + 1) AS claimed,
        iif(fate IN ('open', 'expired', 'claimed'), NULL, block + 2) AS ended
    FROM terms LIMIT -1
)
INSERT INTO jobs (
    job_id, state, owner, c, model_id, sla_secs, rate_in, rate_out, units_in, units_out, designated,
    expires_at, task_cid, fee_bps, gas_fee, escrow, prepaid, posted_block, posted_at, posted_tx,
    provider_id, claimed_block, claimed_at, claimed_tx,
    cause, completion_tok, result_cid, ended_block, ended_log_index, ended_at, ended_tx
)
SELECT '0x' || lower(hex(randomblob(32))),
    CASE WHEN fate = 'settled' THEN 2 WHEN ended THEN 3 WHEN claimed THEN 1 ELSE 0 END,
    printf('0x%040x', who), randomblob(32), model, iif(fate = 'claimed', 86400, 3600),
    '06:' || rate, '06:' || (4 * rate), units, 500, iif(to_anyone, 0, provider),
    at + iif(fate = 'open', 86400, 60), CAST('bafkrei' || lower(hex(randomblob(26))) AS BLOB),
    100, '05:30000', '05:' || escrow, prepaid, block, at, printf('0x%064x', 3 * block),
    iif(claimed, provider, NULL), claimed, iif(claimed, at + 2, NULL),
    iif(claimed, printf('0x%064x', 3 * claimed + 1), NULL),
    CASE fate WHEN 'settled' THEN 1 WHEN 'cancelled' THEN 2 WHEN 'failed' THEN 3
        WHEN 'reclaimed' THEN 4 END,
    iif(fate = 'settled', units % 500, NULL),
    iif(fate = 'settled', CAST('bafkrei' || lower(hex(randomblob(26))) AS BLOB), NULL),
    ended, iif(ended, 0, NULL), iif(ended, at + 4 + units % 40, NULL),
    iif(ended, printf('0x%064x', 3 * ended + 2), NULL)
FROM steps
"""
_BLOBS = "INSERT INTO blobs (cid, keep_until) SELECT task_cid, :now + 86400 FROM jobs ORDER BY 1"


def seed(path: Path, count: int, now: int, recent: int = 4_000) -> None:
    """Make a database at `path` with `count` jobs, the newest of them from just before `now`.

    Of the `recent` newest, a quarter are open and an eighth are claimed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    engine = create_engine(sqlite_url(path))
    with engine.begin() as db:
        for setting in ("journal_mode = OFF", "synchronous = OFF", "cache_size = -400000"):
            db.exec_driver_sql(f"PRAGMA {setting}")
        migrate(db)
        _fill(db, count, now, recent)
    engine.dispose()


async def copy_to(path: Path, url: str) -> None:
    """Put the history that is at `path` into an empty PostgreSQL database."""
    engine = create_engine(sqlite_url(path), connect_args={"check_same_thread": False})
    with closing(Database(url)) as database, engine.connect() as source:
        await database.write(migrate)
        await database.write(copy_tables, source, lambda rows: None)
    engine.dispose()


def _fill(db: Connection, count: int, now: int, recent: int) -> None:
    # Sorting once is much quicker than keeping each index in order.
    for index in jobs.indexes:
        index.drop(db)
    db.execute(text(_JOBS), {"count": count, "now": now, "recent": recent})
    db.execute(text(_BLOBS), {"now": now})
    for index in sorted(jobs.indexes, key=lambda index: str(index.name)):
        index.create(db)
    totals.count_blocks(db, 0, NEWEST_BLOCK)
