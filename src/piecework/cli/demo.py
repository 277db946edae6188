"""`piecework demo`."""

import tempfile
import textwrap
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from piecework.cli.automation.views import automation_json
from piecework.cli.job_views import job_json
from piecework.cli.options import FileName, Json
from piecework.cli.output import note, print_fields, print_json, print_table, progress, say
from piecework.cli.textfile import read_text
from piecework.protocol.errors import InvalidInput
from piecework.protocol.money import format_amount

if TYPE_CHECKING:
    from piecework.chain.deployment import Deployment
    from piecework.client.automations.views import Automation
    from piecework.devnet.question import ChannelReceipt
    from piecework.devnet.search import EmbeddedTexts, Match
    from piecework.devnet.tip import Tip
    from piecework.protocol.wire.jobs import Receipt

_ANY_TEXT_QUERY = "What is this about?"
# A deployment that is named may have no keeper at all.
_ANY_KEEPER_WAIT_SECS = 6
_OWN_KEEPER_WAIT_SECS = 60


async def demo(
    file: Annotated[FileName | None, Parameter(allow_leading_hyphen=True)] = None,
    /,
    *,
    query: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    top: int = 3,
    json: Json = False,
) -> None:
    """Search a text file by meaning, paying by an escrowed job and over a channel.

    Parameters
    ----------
    file
        UTF-8 text with blank lines between its paragraphs. The default is a sample.
    query
        What to look for.
    top
        How many paragraphs to print.
    """
    from piecework.chain.deployment import DeploymentSettings, find_deployment
    from piecework.client.asynchronous import AsyncClient
    from piecework.client.automations.asynchronous import AsyncAutomations
    from piecework.devnet import search
    from piecework.devnet.question import embed_question
    from piecework.devnet.stack import DevStack
    from piecework.devnet.tip import TipAutomation
    from piecework.keys.keystore import find_wallet
    from piecework.runtime.signals import until_signalled
    from piecework.worker import EMBEDDER_NAME, embedder_model, fetch_model, split_text

    if top < 1:
        raise InvalidInput("--top must be at least 1.")
    if query is not None and not query.strip():
        raise InvalidInput("The query is empty. Say what to look for.")
    question = query or (search.SAMPLE_QUERY if file is None else _ANY_TEXT_QUERY)
    text = (
        search.sample_text() if file is None else read_text(file, max_bytes=search.MAX_FILE_BYTES)
    )
    fetch_model()
    if len(split_text(question)) > 1:
        raise InvalidInput("The query is longer than the model reads at once. Shorten it.")
    passages = search.passages_of(text)

    async def run(deployment: "Deployment", key: str | None, keeper_wait: float) -> None:
        # Found once, so that a keystore's password is asked for once.
        wallet = find_wallet(deployment, "client", key)
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(AsyncClient(deployment, key=wallet))
            # The question goes first: if it is rejected, nothing else has been paid for.
            channel, receipts = None, []
            if await client.channels.offers(EMBEDDER_NAME):
                with progress("Embedding the question over a channel"):
                    vector, channel = await embed_question(client, deployment, question, note)
            else:
                note("No provider offers a channel, so the question is a job too.")
                asked = await search.embed_texts(client, [question])
                vector, receipts = asked.vectors[0], asked.receipts
            tipping = None
            if deployment.contracts.automation_registry is not None:
                automations = AsyncAutomations(deployment, key=wallet)
                await stack.enter_async_context(automations)
                tipping = TipAutomation(deployment, automations, note)
                await stack.enter_async_context(tipping)
            with progress(f"Embedding {len(passages):,} passages through the escrow"):
                texts = [passage.text for passage in passages]
                before_first = tipping.create_for if tipping else None
                embedded = await search.embed_texts(client, texts, before_first)
            automation = await tipping.outcome(keeper_wait) if tipping else None
            tip, decimals = tipping.tip if tipping else None, (await client.connect()).decimals
        matches = search.rank(passages, embedded.vectors, vector)[:top]
        receipts += embedded.receipts
        if json:
            tipped = _tip_json(tip, automation) if tip and automation else None
            paid = {"job_seconds": embedded.seconds, "channel": channel and _channel_json(channel)}
            print_json(_as_json(question, matches, receipts) | paid | {"automation": tipped})
        else:
            _print_matches(question, matches)
            _print_receipt(receipts, decimals)
            if channel:
                _print_comparison(embedded, channel, decimals)
            if tip and automation:
                _print_tip(tip, automation, decimals)

    if DeploymentSettings.from_environment().deployment:
        await run(find_deployment(), None, _ANY_KEEPER_WAIT_SECS)
        return

    async def run_on_own(own: "Deployment") -> bool:
        await run(own, own.accounts["client"].key, _OWN_KEEPER_WAIT_SECS)
        return True

    note("Starting a chain, a node, a worker and a keeper")
    with tempfile.TemporaryDirectory(prefix="piecework-demo-") as folder:
        stack = DevStack(Path(folder), models=[embedder_model()], keeps_chain=False, progress=note)
        if not await until_signalled(stack.run(run_on_own)):
            raise KeyboardInterrupt


def _as_json(query: str, matches: "list[Match]", receipts: "list[Receipt]") -> dict[str, Any]:
    return {
        "query": query,
        "matches": [
            {"text": match.passage.paragraph, "score": match.score, "passage": match.passage.text}
            for match in matches
        ],
        "jobs": [
            job_json(receipt.job)
            | {
                "steps": [dict(step) for step in receipt.steps],
                "payments": [dict(payment) for payment in receipt.payments],
            }
            for receipt in receipts
        ],
    }


def _print_matches(query: str, matches: "list[Match]") -> None:
    say(f"\nClosest to: {query}")
    for match in matches:
        passage = match.passage
        words = passage.text if passage.text == passage.paragraph else f"… {passage.text} …"
        lines = textwrap.wrap(" ".join(words.split()), 88)
        say(f"\n{match.score:5.2f}  " + "\n       ".join(lines))


def _print_receipt(receipts: "list[Receipt]", decimals: int) -> None:
    rows, paid = [], Counter[tuple[str, str]]()
    for receipt in receipts:
        paid.update({(p.role, p.address): p.amount for p in receipt.payments})
        rows.append(
            (
                receipt.job.job_id[:12] + "…",
                " → ".join(step.event for step in receipt.steps),
                format_amount(receipt.job.escrow, decimals),
                *(format_amount(payment.amount, decimals) for payment in receipt.payments),
                f"{sum(step.gas for step in receipt.steps):,}",
            )
        )
    say()
    print_table(("job", "states", "escrow", "provider", "treasury", "refund", "gas"), rows)
    say()
    print_table(
        ("paid to", "tokens", "address"),
        [(role, format_amount(sum_, decimals), address) for (role, address), sum_ in paid.items()],
    )


def _channel_json(receipt: "ChannelReceipt") -> dict[str, Any]:
    return asdict(receipt.channel) | {
        "calls": [
            {"cost": call.cost, "gas_fee": call.gas_fee, "seconds": seconds}
            for call, seconds in (receipt.first, receipt.second)
        ],
        "gas": sum(receipt.transactions.values()),
        "transactions": list(receipt.transactions),
    }


def _print_comparison(job: "EmbeddedTexts", channel: "ChannelReceipt", decimals: int) -> None:
    from piecework.client.spending_limit import cost_of

    def column(cost: int, gas: list[int], seconds: float) -> tuple[str, ...]:
        amount = format_amount(cost, decimals)
        return amount, str(len(gas)), f"{sum(gas):,}", f"{seconds * 1000:,.0f} ms"

    job_cost = sum(cost_of(receipt.job) for receipt in job.receipts)
    job_gas = Counter[str]()  # By transaction, since a post and its claim may share one.
    for step in (step for receipt in job.receipts for step in receipt.steps):
        job_gas[step.tx_hash] += step.gas
    first, second, gas = channel.first, channel.second, list(channel.transactions.values())
    columns = {
        "": ("cost", "transactions", "gas", "time"),
        "passages, by escrow": column(job_cost, list(job_gas.values()), job.seconds),
        "question, by channel": column(first.result.cost, gas, first.seconds),
        "again, on that channel": column(second.result.cost, [], second.seconds),
    }
    say()
    print_table(list(columns), list(zip(*columns.values(), strict=True)))
    status = channel.channel
    if status.state == "closed":
        say(f"\nThe channel is closed, and {format_amount(status.refunded, decimals)} came back.")
    else:
        say("\nThe channel is closing. `piecework channel list` says when its deposit comes back.")


def _tip_json(tip: "Tip", automation: "Automation") -> dict[str, Any]:
    paid = tip.amount if automation.status == "executed" else 0
    payment = {"address": tip.payee, "amount": paid}
    return automation_json(automation) | {"job": tip.job_id, "payment": payment, "fee": tip.fee}


def _print_tip(tip: "Tip", automation: "Automation", decimals: int) -> None:
    say(f'\nAutomation {automation.id} waited for job("{tip.job_id[:12]}…").settled')
    fields = {"status": f"pending → {automation.status}"}
    for run in automation.history:
        if run.succeeded:
            fields["tip"] = f"{format_amount(tip.amount, decimals)} to the provider, {tip.payee}"
        runner = "this wallet" if run.keeper == automation.owner else "the keeper"
        fields["reward"] = f"{format_amount(run.reward, decimals)} to {runner}, {run.keeper}"
        fields["transaction"] = run.tx_hash
    print_fields(fields | {"fee": format_amount(tip.fee, decimals)})
