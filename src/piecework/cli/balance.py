"""`piecework balance`: the wallet, and the prepaid balance in the registry."""

from typing import TYPE_CHECKING

from cyclopts import App

import piecework
from piecework.cli.options import Json
from piecework.cli.output import print_json, print_table, progress, say
from piecework.protocol.money import format_amount

if TYPE_CHECKING:
    from piecework import AsyncClient, Balances

app = App(name="balance", help="Show, fill or empty your prepaid balance.")


@app.command
async def show(*, json: Json = False) -> None:
    """Show what you hold, and how much of it your unclaimed orders need."""
    async with piecework.AsyncClient() as client:
        await _report(client, await client.balances(), json)


@app.command
async def deposit(amount: str, /, *, json: Json = False) -> None:
    """Move tokens from your wallet to your prepaid balance. The node pays the gas.

    Parameters
    ----------
    amount
        Whole tokens, such as 2.5.
    """
    async with piecework.AsyncClient() as client:
        with progress("Depositing"):
            balances = await client.deposit(amount)
        await _report(client, balances, json)


@app.command
async def withdraw(amount: str, /, *, to: str | None = None, json: Json = False) -> None:
    """Move tokens out of your prepaid balance. The node pays the gas.

    Parameters
    ----------
    amount
        Whole tokens, such as 2.5, or `all` for all that no unclaimed order needs.
    to
        The address to pay, if not your own.
    """
    async with piecework.AsyncClient() as client:
        with progress("Withdrawing"):
            balances = await client.withdraw(None if amount.lower() == "all" else amount, to=to)
        await _report(client, balances, json)


async def _report(client: "AsyncClient", balances: "Balances", json: bool) -> None:
    decimals = (await client.connect()).decimals
    if json:
        print_json(dict(balances) | {"decimals": decimals})
        return
    holdings = {
        "wallet": (balances.wallet, balances.wallet_committed),
        "prepaid": (balances.prepaid, balances.prepaid_committed),
    }
    say(balances.address)
    print_table(
        ("", "holds", "unclaimed orders need"),
        [(name, *(format_amount(n, decimals) for n in pair)) for name, pair in holdings.items()],
    )
