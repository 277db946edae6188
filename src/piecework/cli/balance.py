"""`piecework balance`: the wallet, and the prepaid balance in the registry."""

from typing import TYPE_CHECKING

from cyclopts import App

import piecework
from piecework.cli.options import Direct, Json
from piecework.cli.output import print_json, print_table, progress, say
from piecework.protocol.money import format_amount

if TYPE_CHECKING:
    from piecework import AsyncClient, Balances

app = App(name="balance", help="Show, fill or empty your prepaid balance.")


@app.command
async def show(*, direct: bool = False, json: Json = False) -> None:
    """Show what you hold, and how much of it your unclaimed orders need.

    Parameters
    ----------
    direct
        Read the chain, with no node. That leaves out the orders.
    """
    async with piecework.AsyncClient() as client:
        await _report(client, await client.balances(direct=direct), json, direct=direct)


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
async def withdraw(
    amount: str, /, *, to: str | None = None, direct: Direct = False, json: Json = False
) -> None:
    """Move tokens out of your prepaid balance. The node pays the gas, unless --direct is given.

    Parameters
    ----------
    amount
        Whole tokens, such as 2.5, or `all` for all that no unclaimed order needs. With --direct,
        `all` is the whole balance.
    to
        The address to pay, if not your own.
    """
    async with piecework.AsyncClient() as client:
        with progress("Withdrawing"):
            tokens = None if amount.lower() == "all" else amount
            balances = await client.withdraw(tokens, to=to, direct=direct)
        await _report(client, balances, json, direct=direct)


async def _report(
    client: "AsyncClient", balances: "Balances", json: bool, *, direct: bool = False
) -> None:
    decimals = await client.decimals()
    if json:
        unknown = dict.fromkeys(("wallet_committed", "prepaid_committed") if direct else ())
        print_json(dict(balances) | unknown | {"decimals": decimals})
        return
    holdings = {
        "wallet": (balances.wallet, balances.wallet_committed),
        "prepaid": (balances.prepaid, balances.prepaid_committed),
    }
    say(balances.address)
    rows = [
        (name, format_amount(held, decimals), "-" if direct else format_amount(needed, decimals))
        for name, (held, needed) in holdings.items()
    ]
    print_table(("", "holds", "unclaimed orders need"), rows)
