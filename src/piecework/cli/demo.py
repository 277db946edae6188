"""`piecework demo`."""

import tempfile
import textwrap
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from piecework.cli.automation_views import automation_json
from piecework.cli.job_views import job_json
from piecework.cli.options import FileName, Json
from piecework.cli.output import note, print_fields, print_json, print_table, progress, say
from piecework.cli.textfile import read_text
from piecework.protocol.errors import InvalidInput
from piecework.protocol.money import format_amount

if TYPE_CHECKING:
    from piecework.chain.deployment import Deployment
    from piecework.client.automations.views import Automation
    from piecework.devnet.search import SearchResults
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
    """Search a text file by meaning, as paid jobs through a real escrow.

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
    from piecework.devnet.stack import DevStack
    from piecework.devnet.tip import TipAutomation
    from piecework.keys.keystore import find_wallet
    from piecework.runtime.signals import until_signalled
    from piecework.worker import embedder_model, fetch_model, split_text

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
            tipping = None
            if deployment.contracts.automation_registry is not None:
                automations = AsyncAutomations(deployment, key=wallet)
                await stack.enter_async_context(automations)
                tipping = TipAutomation(deployment, automations, note)
                await stack.enter_async_context(tipping)
            with progress(f"Embedding {len(passages):,} passages", len(passages)) as advance:
                before_first = tipping.create_for if tipping else None
                results = await search.search(client, passages, question, advance, before_first)
            automation = await tipping.outcome(keeper_wait) if tipping else None
            tip, decimals = tipping.tip if tipping else None, (await client.connect()).decimals
        if json:
            tipped = _tip_json(tip, automation) if tip and automation else None
            print_json(_as_json(question, results, top) | {"automation": tipped})
        else:
            _print_matches(question, results, top)
            _print_receipt(results.receipts, decimals)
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


def _as_json(query: str, results: "SearchResults", top: int) -> dict[str, Any]:
    return {
        "query": query,
        "matches": [
            {"text": match.passage.paragraph, "score": match.score, "passage": match.passage.text}
            for match in results.matches[:top]
        ],
        "jobs": [
            job_json(receipt.job)
            | {
                "steps": [dict(step) for step in receipt.steps],
                "payments": [dict(payment) for payment in receipt.payments],
            }
            for receipt in results.receipts
        ],
    }


def _print_matches(query: str, results: "SearchResults", top: int) -> None:
    say(f"\nClosest to: {query}")
    for match in results.matches[:top]:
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
    steps = [step for receipt in receipts for step in receipt.steps]
    gas, transactions = sum(step.gas for step in steps), len({step.tx_hash for step in steps})
    say(f"\n{len(receipts)} jobs in {transactions} transactions used {gas:,} gas.")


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
