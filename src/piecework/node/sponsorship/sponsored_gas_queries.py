"""Queries on sponsored gas: what the relayer has spent or promised, and no gas fee has paid for.

A charge is drawn on the *common* budget, which anybody may use and which comes back after a day,
or on its wallet's *credit*, which settled jobs earn and which never comes back. A claim repays the
charges of its job. What pays a gas fee needs neither, and is limited only as *waste*.

Getting money out has *exemptions*, which no budget limits. Each serves once, and a wallet gains
another only by an order or a deposit, which is charged here or paid for by whoever sends it.
"""

import math
import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from sqlalchemy import (
    BindParameter,
    Connection,
    Select,
    bindparam,
    delete,
    func,
    insert,
    select,
    update,
)

from piecework.node.db.bulk import chunks
from piecework.node.market.tables import jobs, owner_totals
from piecework.node.relay.tables import outbox
from piecework.node.sponsorship.tables import gas_advances

DAY = 86_400
# What one settled job adds to its owner's credit: one more order.
CREDIT_FOR_A_JOB = 250_000
# An order lives for a day at most, so by then its charge will never be repaid.
_FINAL_AFTER = 2 * DAY
# An operation is queued as soon as its blob is stored.
_QUEUED_WITHIN = 3_600
_NEVER = 2**62
_PARTIAL = "partial withdrawal "

_row = gas_advances.c
_WALLETS: BindParameter[Any] = bindparam("wallets", expanding=True)
_SINCE = _row.common.is_(True), _row.at > bindparam("since")
_SPENT = select(func.coalesce(func.sum(_row.gas), 0)).where(*_SINCE)
_WASTED = select(func.coalesce(func.sum(_row.gas), 0)).where(
    _row.is_waste.is_(True), _row.at > bindparam("since")
)
_BY_WALLET = select(_row.wallet, func.sum(_row.gas)).where(_row.wallet.in_(_WALLETS))
_BY_WALLET = _BY_WALLET.group_by(_row.wallet)
# As `IS NOT`, so that SQLite reads the wallet's rows and not the whole day's.
_SHARES = _BY_WALLET.where(_row.common.is_not(False), _row.at > bindparam("since"))
_DRAWN = _BY_WALLET.where(_row.common.is_not(True))
_LOST = _DRAWN.where(_row.job_id.is_(None))
_RISKED = _row.is_waste.is_(True), _row.operation.is_not(None)
_UNDER_WAY = select(_row.wallet, func.count()).where(_row.wallet.in_(_WALLETS), *_RISKED)
_UNDER_WAY = _UNDER_WAY.group_by(_row.wallet)
_SETTLED = (
    select(owner_totals.c.owner, func.sum(owner_totals.c.completed))
    .where(owner_totals.c.owner.in_(_WALLETS))
    .group_by(owner_totals.c.owner)
)
_KEYS: BindParameter[Any] = bindparam("keys", expanding=True)
_KNOWN = select(_row.id).where(_row.id.in_(_KEYS))
_OWNERS = select(jobs.c.job_id, jobs.c.owner).where(jobs.c.job_id.in_(_KEYS))
_PAYERS = _OWNERS.where(~jobs.c.prepaid)
_ANY_RISKED = select(_row.id).where(_row.operation.in_(_KEYS), _row.is_waste.is_(True)).limit(1)
_REPAY = delete(gas_advances).where(_row.job_id.in_(_KEYS))
_KEEP = update(gas_advances).where(_row.operation.in_(_KEYS)).values(operation=None)
_RETURN = delete(gas_advances).where(_row.operation.in_(_KEYS))
_NOT_QUEUED = _row.operation.is_not(None), _row.operation.not_in(select(outbox.c.id))
_ANY = select(_row.id).limit(1)


@dataclass(frozen=True)
class GasCharge:
    wallet: str
    gas: int
    job_id: str | None = None
    """The job whose claim would repay it."""
    concerns: str | None = None
    """The job whose claim overran."""
    operation: str | None = None
    """The id of the operation whose rejection would refund it."""
    exemption: str | None = None
    """The name of an exemption that it may use, if no other charge has."""
    is_waste: bool = False
    """Whether it counts against the limit on waste too. See admission/waste_limit.py."""


@dataclass(frozen=True)
class GasBudget:
    """Gas for a day."""

    in_all: int
    for_a_wallet: int


class Denial(Enum):
    """The budget that has no room, by its error code."""

    WALLET = "wallet_gas_budget"
    COMMON = "gas_budget"


def partial_withdrawal(wallet: str) -> str:
    """Return the name of the exemption for one withdrawal of a part. A deposit renews it."""
    return _PARTIAL + wallet


def cash_out(wallet: str) -> str:
    """Return the name of the exemption for a provider's deposit. Paying a gas fee renews it."""
    return f"cash-out {wallet}"


def allowed_at_once(waste: int, limit: int, credit: int) -> float:
    """Return how many operations a wallet may have under way outside the budget.

    One transfer fails them all. With one for each wallet, an attacker pays for a transfer at every
    step to the limit. Beyond it, a wallet risks only what its fees have earned.
    """
    if waste < limit // 10:
        return math.inf
    return max(0, credit) // CREDIT_FOR_A_JOB + (waste < limit)


def has_record(db: Connection, wallet: str) -> bool:
    """Whether the wallet has paid for a job that was settled."""
    return _sums(db, _SETTLED, [wallet])[wallet] > 0


def spent(db: Connection, now: int) -> int:
    """Return the gas drawn on the common budget in the last day."""
    return int(db.scalar(_SPENT, {"since": now - DAY}) or 0)


def wasted(db: Connection, now: int) -> int:
    """Return the part of `spent` that is waste, or is drawn as waste until it is mined."""
    return int(db.scalar(_WASTED, {"since": now - DAY}) or 0)


def credit_left(db: Connection, wallets: Collection[str]) -> Counter[str]:
    """Return each wallet's credit, with what its orders have drawn: claims may yet repay that."""
    return _credit(db, wallets, _LOST)


def draw(
    db: Connection, wanted: Sequence[GasCharge], budget: GasBudget, now: int
) -> list[str | Denial]:
    """Record the charges that fit, and return each one's row id, or the budget that denies it."""
    wallets = {each.wallet for each in wanted}
    credit = _credit(db, wallets, _DRAWN)
    shares, in_all = _sums(db, _SHARES, wallets, since=now - DAY), spent(db, now)
    if unused := {each.exemption for each in wanted if each.exemption}:
        unused -= set(db.scalars(_KNOWN, {"keys": list(unused)}))

    results: list[str | Denial] = []
    rows = []
    for each in wanted:
        wallet, gas, denial = each.wallet, each.gas, None
        if in_all + gas > budget.in_all:
            denial = Denial.COMMON
        elif shares[wallet] + gas > budget.for_a_wallet:
            denial = Denial.WALLET

        # A wallet has only one of these, so they are saved for when they are needed.
        exemption, saved = each.exemption, (partial_withdrawal(wallet), cash_out(wallet))
        if exemption in unused and (denial or exemption not in saved):
            unused.remove(exemption)
            rows.append(_values(replace(each, gas=0), now, common=True) | {"id": exemption})
        # Orders go on credit first, since a claim restores it and newcomers need the room.
        elif credit[wallet] >= gas and (each.job_id or denial):
            credit[wallet] -= gas
            rows.append(_values(each, now, common=False))
        elif denial:
            results.append(denial)
            continue
        else:
            shares[wallet] += gas
            in_all += gas
            rows.append(_values(each, now, common=True))
        results.append(rows[-1]["id"])
    if rows:
        db.execute(insert(gas_advances), rows)
    return results


def draw_as_waste(
    db: Connection, wanted: Sequence[GasCharge], limit: int, now: int
) -> list[str | None]:
    """Record the charges that the limit on waste allows, and return each one's row id or None."""
    wallets = {each.wallet for each in wanted}
    credit, under_way = credit_left(db, wallets), _sums(db, _UNDER_WAY, wallets)
    waste = wasted(db, now)

    results: list[str | None] = []
    rows = []
    for each in wanted:
        if under_way[each.wallet] < allowed_at_once(waste, limit, credit[each.wallet]):
            under_way[each.wallet] += 1
            waste += each.gas
            rows.append(_values(replace(each, is_waste=True), now, common=True))
            results.append(rows[-1]["id"])
        else:
            results.append(None)
    if rows:
        db.execute(insert(gas_advances), rows)
    return results


def give_back(db: Connection, ids: Collection[str]) -> None:
    db.execute(delete(gas_advances).where(_row.id.in_(ids)))


def forfeit(db: Connection, exemption: str) -> None:
    """Keep an exemption used even if its operation fails."""
    db.execute(update(gas_advances).where(_row.id == exemption).values(operation=None))


def close(db: Connection, mined: Sequence[str], failed: Sequence[str]) -> None:
    """Refund the operations that failed. A mined one stays owed, even if a repeat of it fails."""
    for statement, operations in ((_KEEP, mined), (_RETURN, failed)):
        if operations:
            db.execute(statement, {"keys": operations})


def lower(db: Connection, job_ids: Collection[str], gas: int) -> None:
    db.execute(update(gas_advances).where(_row.job_id.in_(job_ids), _row.gas > gas).values(gas=gas))


def repay(db: Connection, claimed: Sequence[str]) -> None:
    if claimed and db.scalar(_ANY) is not None:
        for keys in chunks(claimed):
            db.execute(_REPAY, {"keys": keys})


def charge(
    db: Connection, overruns: Sequence[GasCharge], now: int, operations: Sequence[str] = ()
) -> None:
    """Record gas that is already spent. With no `wallet`, the owner of its job is charged.

    It is waste if one of its transaction's `operations` was drawn as such.
    """
    owners = job_owners(db, [overrun.concerns for overrun in overruns if overrun.concerns])
    charged = [replace(o, wallet=o.wallet or owners.get(o.concerns or "", "")) for o in overruns]
    if db.scalar(_ANY_RISKED, {"keys": list(operations)}):
        charged = [replace(overrun, is_waste=True) for overrun in charged]
    credit = credit_left(db, {overrun.wallet for overrun in charged})
    rows = []
    for overrun in charged:
        left = max(0, credit[overrun.wallet])
        credit[overrun.wallet] -= overrun.gas
        for gas, common in ((min(left, overrun.gas), False), (overrun.gas - left, True)):
            if gas > 0:
                rows.append(_values(replace(overrun, gas=gas), now, common=common))
    if rows:
        db.execute(insert(gas_advances), rows)


def job_owners(db: Connection, job_ids: Collection[str]) -> dict[str, str]:
    return dict(db.execute(_OWNERS, {"keys": list(job_ids)}).all())


def wallet_payers(db: Connection, job_ids: Collection[str]) -> dict[str, str]:
    """Return, by job, the owners whose payments a claim would ask the token for."""
    return dict(db.execute(_PAYERS, {"keys": list(job_ids)}).all())


def tidy(db: Connection, now: int) -> None:
    """Forget the common budget's past, and keep one row of each wallet's."""
    # A crash came between the charge and the outbox, or a restore has dropped the operation.
    db.execute(delete(gas_advances).where(*_NOT_QUEUED, _row.at < now - _QUEUED_WITHIN))
    old, expires = _row.at < now - _FINAL_AFTER, ~_row.id.startswith(_PARTIAL)
    db.execute(delete(gas_advances).where(_row.common.is_(True), old, expires))
    lost = select(_row.wallet, func.sum(_row.gas)).where(_row.common.is_(False), old)
    for wallet, gas in db.execute(lost.group_by(_row.wallet)).all():
        before = db.scalar(select(_row.gas).where(_row.id == wallet)) or 0
        give_back(db, [wallet])
        total = _values(GasCharge(wallet, before + int(gas)), _NEVER, common=False)
        db.execute(insert(gas_advances), total | {"id": wallet})
    db.execute(delete(gas_advances).where(_row.common.is_(False), old))


def _credit(db: Connection, wallets: Collection[str], used: Select[Any, Any]) -> Counter[str]:
    credit = Counter({w: CREDIT_FOR_A_JOB * n for w, n in _sums(db, _SETTLED, wallets).items()})
    if earners := list(+credit):
        credit.subtract(_sums(db, used, earners))
    return credit


def _sums(
    db: Connection, query: Select[Any, Any], wallets: Collection[str], **values: int
) -> Counter[str]:
    rows = db.execute(query, {"wallets": list(wallets), **values})
    return Counter({wallet: int(total) for wallet, total in rows})


def _values(each: GasCharge, at: int, *, common: bool) -> dict[str, Any]:
    kept = {name: getattr(each, name) for name in ("wallet", "gas", "job_id", "operation")}
    is_waste = common and each.is_waste
    return kept | {"id": uuid.uuid4().hex, "at": at, "common": common, "is_waste": is_waste}
