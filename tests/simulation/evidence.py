"""What a run left behind, read from the chain itself and from the parts' folders."""

import json
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import create_engine, select
from sqlalchemy.exc import DatabaseError

from piecework.chain.abi.events import Event
from piecework.chain.logs.filter import LogFilter
from piecework.node.automations.tables import automation_events, automations
from piecework.node.channels.tables import channel_events, channel_payouts, channels
from piecework.node.indexer.tables import catalog_events
from piecework.node.market.tables import jobs as job_rows
from piecework.node.market.tables import owner_totals
from piecework.node.relay.tables import outbox, sender_journal
from piecework.protocol.ids import to_hex
from tests.simulation.chain import KEEPERS, WORKERS
from tests.simulation.workload import BELL, PLAINTEXT
from tests.support.blobs import CREDENTIALS
from tests.support.proxy import API_KEY

_OF_THE_MARKET = (job_rows, owner_totals, catalog_events, channels, channel_events, channel_payouts)
INDEX = {t.name: t for t in (*_OF_THE_MARKET, automation_events, automations)}
QUEUES = {t.name: t for t in (outbox, sender_journal)}


class Undone(NamedTuple):
    """An event that had its confirmations when a reorg removed it."""

    event: Event
    signed: frozenset
    """The hashes of the transactions that were mined or waiting then."""


def _ending_by(event):
    if event.name == "Settled":
        return "settled"
    return {2: "cancelled", 3: "failed", 4: "reclaimed"}[event.args["cause"]]


class Job(NamedTuple):
    payer: str
    tag: int
    """Its `units_out`, which names the errand or the line."""
    events: list
    """Every log that names it, from `Posted` on."""
    expired: bool
    undone: list
    """Each `Undone` that had ended it."""

    def first(self, name):
        return next((event for event in self.events if event.name == name), None)

    @property
    def ending(self):
        if ended := self.first("Settled") or self.first("Ended"):
            return _ending_by(ended)
        return "expired" if self.expired and not self.first("Claimed") else None

    @property
    def overturned(self):
        """The confirmed ending that a reorg replaced, in a way that no node can prevent."""
        for event, signed in self.undone:
            before, claim = _ending_by(event), self.first("Claimed")
            if before == "cancelled":
                is_lost = claim is not None and claim.tx_hash in signed
            elif before == "failed" and not self.events[0].args["designated"]:
                is_lost = self.ending in ("cancelled", "settled")
            else:
                is_lost = self.ending in ("cancelled", "failed")
            if is_lost and before != self.ending:
                return before
        return None


@dataclass
class Channel:
    payer: str
    worker: str
    gas_fees: list
    deposited: int = 0
    claimed: int = 0
    refunded: int = 0


class Ring(NamedTuple):
    """A transfer to the bell."""

    position: int
    time: int
    amount: int


@dataclass
class Evidence:
    struck: Counter
    """How often each kind of fault had an effect."""
    undone: list
    """Each `Undone`, whether or not it was mined again."""
    names: dict
    """Whose each address is."""
    time: int
    events: list
    """Every log of the registries, their companions and the token."""
    rings: list
    tokens: dict
    """What each holder has by the token's word; and below, by each registry's."""
    prepaid: dict
    earned: dict
    earned_on_logs: dict
    supply: int
    waiting: list
    """The transactions in the mempool."""
    errands: dict
    reports: dict
    charged: dict
    """What the workers have on record for each channel, without the fee."""
    batches: int
    rows: list
    """The rows of the batches' output files."""
    automations: list
    indexes: dict
    """By part, and then by table."""
    queues: dict
    lives: dict
    secrets: list

    def named(self, contract, *events):
        return [e for e in self.events if self.names[e.address] == contract and e.name in events]

    def told(self, event):
        """Each report of that event, with its customer and all that is known of its errand."""
        for customer, errands in self.errands.items():
            for events in errands.values():
                if event in events:
                    yield customer, events[event], events

    @property
    def channels(self):
        found = {}
        for event in self.named("router", "ChannelFunded"):
            provider_id, _, _, amount, gas_fee = event.args["deposit"]
            parties = (self.names[event.args["payer"]], WORKERS[provider_id - 1])
            channel = found.setdefault(to_hex(event.args["channelId"]), Channel(*parties, []))
            channel.deposited += amount
            channel.gas_fees.append(gas_fee)
        for event in self.named("escrow", "Claimed", "Refunded"):
            channel = found[to_hex(event.args["channelId"])]
            channel.claimed += event.args.get("claimAmount", 0)
            channel.refunded += event.args.get("amount", 0)
        return found

    @property
    def jobs(self):
        by_id = defaultdict(list)
        for event in self.named("job_registry", "Posted", "Claimed", "Settled", "Ended"):
            by_id[to_hex(event.args["jobId"])].append(event)
        undone = defaultdict(list)
        for each in self.undone:
            if each.event.name in ("Settled", "Ended") and "jobId" in each.event.args:
                undone[to_hex(each.event.args["jobId"])].append(each)
        posts = {job_id: events[0].args for job_id, events in by_id.items()}
        return {
            job_id: Job(
                self.names[post["owner"]],
                post["unitsOut"],
                by_id[job_id],
                post["expiresAt"] < self.time,
                undone[job_id],
            )
            for job_id, post in posts.items()
        }


async def gather(world):
    chain, contracts = world.chain, world.chain.contracts
    head, time = chain.head, chain.time
    names = {wallet.address: name for name, wallet in world.wallets.items()}
    at = dict(world.deployment.contracts)
    names |= {address: name for name, address in (dict(at.pop("channels")) | at).items()}
    companions = (contracts.channels.escrow, contracts.channels.router, contracts.event_trigger)
    decode = LogFilter([*contracts.registries, *companions, contracts.usdc]).decode
    logs = await chain.rpc.call("eth_getLogs", {"fromBlock": "0x0", "toBlock": hex(head)})
    events = list(filter(None, map(decode, logs)))
    holders = {list(event.args.values())[1] for event in events if event.name == "Transfer"}

    async def balances(contract, addresses):
        return {
            names.get(address, address): await contract.read("balanceOf", address, block=head)
            for address in addresses
        }

    earners = [world.wallets[name].address for name in (*KEEPERS, "owner", "treasury")]
    earners.append(contracts.event_trigger.address)
    outputs = sorted((world.folder / "batch").glob("*.out"))
    evidence = Evidence(
        struck=world.struck,
        undone=[
            Undone(event, signed)
            for log, confirmations, signed in chain.undone
            if confirmations >= world.plan.confirmations and (event := decode(log))
        ],
        names=names,
        time=time,
        events=events,
        rings=[_ring(log) for log in logs if log["topics"][2:] == [f"0x{BELL[2:]:0>64}"]],
        tokens=await balances(contracts.usdc, holders),
        prepaid=await balances(contracts.job_registry, holders & names.keys()),
        earned=await balances(contracts.automation_registry, earners),
        earned_on_logs=await balances(contracts.event_trigger, earners),
        supply=await contracts.usdc.read("totalSupply", block=head),
        waiting=[(names[sent["from"]], int(sent["nonce"], 16)) for sent in await chain.pool()],
        errands={name: dict(errands) for name, errands in world.errands.items()},
        reports=deepcopy(world.reports),
        charged={},
        batches=world.batches,
        rows=[json.loads(row) for path in outputs for row in path.read_text().splitlines()],
        automations=list(world.automations),
        indexes={},
        queues={},
        lives={name: deepcopy(part.lives) for name, part in world.parts.items()},
        secrets=[API_KEY, PLAINTEXT, *(wallet.secret.hex() for wallet in world.wallets.values())],
    )
    if world.database:
        evidence.secrets += [world.services.postgres.password, CREDENTIALS["AWS_SECRET_ACCESS_KEY"]]
    for name in ("node-1", "fresh-node"):
        url = f"sqlite:///{world.folder / name / 'node' / 'node.db'}"
        if world.database and name == "node-1":
            url = world.database.replace("postgresql:", "postgresql+psycopg:")
        tables = _node_tables(url)
        evidence.indexes[name] = {table: tables.get(table) for table in INDEX}
        evidence.queues |= {f"{name}'s {table}": len(tables.get(table, ())) for table in QUEUES}
    for name in (*KEEPERS, "fresh-keeper"):
        folder = world.folder / name / "keeper"
        evidence.indexes[name] = {
            "events": _rows(folder / "index.db", "SELECT subject, event FROM events"),
            "finished": _rows(folder / "index.db", "SELECT subject FROM finished"),
        }
        evidence.queues[f"{name}'s journal"] = len(list(folder.glob("journal/*.json")))
    for part in world.parts_in("worker"):
        saved = _rows(world.folder / part.name / "jobs.db", "SELECT job_id FROM jobs")
        evidence.queues[f"{part.name}'s saved jobs"] = len(saved or ())
        rows = _rows(world.folder / part.name / "channels.db", "SELECT id, charged FROM channels")
        evidence.charged |= {channel_id: int(charged) for channel_id, charged in rows or ()}
    return evidence


def _ring(log):
    block, index, time, amount = (
        int(log[field], 16)
        for field in ("blockNumber", "transactionIndex", "blockTimestamp", "data")
    )
    return Ring(block << 64 | index << 32, time, amount)


def _node_tables(url):
    engine = create_engine(url)
    try:
        with engine.connect() as db:
            tables = (INDEX | QUEUES).values()
            return {t.name: {repr(tuple(row)) for row in db.execute(select(t))} for t in tables}
    except DatabaseError:
        return {}
    finally:
        engine.dispose()


def _rows(path, query):
    try:
        with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
            return set(db.execute(query))
    except sqlite3.DatabaseError:
        return None
