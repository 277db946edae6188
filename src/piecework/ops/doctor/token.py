"""Checks by simulation that a token accepts the payments that piecework signs."""

import secrets

from piecework.chain.abi.calls import Call
from piecework.chain.errors import DeploymentError, Reverted
from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.contract import Contract
from piecework.chain.rpc.simulation import simulate
from piecework.keys.wallet import Wallet
from piecework.ops.doctor.findings import Findings, fault, ok, warning
from piecework.protocol.ids import from_hex, to_hex
from piecework.protocol.signing import Domains
from piecework.protocol.typed_data import contract_separator

USUAL_DECIMALS = 6
_MOST_DECIMALS = 18
_ADVICE = "Name a token with EIP-3009, such as Circle's own USDC."


def token_at(rpc: Rpc, address: str) -> Contract:
    # The development token has USDC's interface.
    return Contract(rpc, "DevToken", address)


async def check_token(rpc: Rpc, chain_id: int, address: str, *, new: bool = False) -> Findings:
    """Check a token. `new` is for a future deployment, which will have the default fees."""
    if await rpc.call("eth_getCode", address, "latest") == "0x":
        yield fault(f"There is no contract at {address} on chain {chain_id}. Check the address.")
        return
    token, payer = token_at(rpc, address), Wallet(secrets.token_bytes(32))
    views: dict[str, tuple[object, ...]] = {
        **dict.fromkeys(("name", "version", "decimals", "DOMAIN_SEPARATOR"), ()),
        "balanceOf": (payer.address,),
        "allowance": (payer.address, payer.address),
        "authorizationState": (payer.address, bytes(32)),
    }
    results = {view: await _read(token, view, *args) for view, args in views.items()}
    if missing := [f"{view}()" for view, result in results.items() if result is None]:
        yield fault(f"The token does not implement {', '.join(missing)}. {_ADVICE}")
        return
    name, version, decimals = str(results["name"]), str(results["version"]), results["decimals"]
    assert isinstance(decimals, int)

    if decimals != USUAL_DECIMALS:
        unfit = new and not USUAL_DECIMALS < decimals <= _MOST_DECIMALS
        yield (fault if unfit else warning)(
            f"The token has {decimals} decimals, and the contracts' default fees and their bounds "
            f"on automations' fees are made for {USUAL_DECIMALS}. "
            + (
                f"Name a token with {USUAL_DECIMALS} to {_MOST_DECIMALS}."
                if unfit
                else "See to `piecework admin fees` and `piecework admin automation-fees`."
            )
        )
    if results["DOMAIN_SEPARATOR"] != contract_separator(name, version, chain_id, address):
        yield fault(
            f"The token's EIP-712 domain is not its name {name[:80]!r}, its version "
            f"{version[:20]!r}, this chain and its address, so it would reject every payment "
            f"that piecework signs. {_ADVICE}"
        )
        return
    payee = to_hex(secrets.token_bytes(20))
    domains = Domains(chain_id, payee, payee, payee, address, name, version)
    if flaw := await _flaw_in_payments(rpc, token, domains, payer):
        yield fault(flaw)
    else:
        yield ok(
            f"{name[:80]!r}, version {version[:20]!r}, with {decimals} decimals, has the domain "
            "that piecework signs for and takes a signed payment."
        )


async def is_frozen(rpc: Rpc, token: str, account: str) -> bool:
    """Return whether a token with USDC's blacklist has `account` on it."""
    return await _read(token_at(rpc, token), "isBlacklisted", account) is True


async def _flaw_in_payments(
    rpc: Rpc, token: Contract, domains: Domains, payer: Wallet
) -> str | None:
    """Simulate payments of zero, which need no funds and pass through all USDC's checks."""
    payee, nonce = domains.job_registry, to_hex(secrets.token_bytes(32))
    other = Wallet(secrets.token_bytes(32))
    expires_at = (await get_header(rpc)).timestamp + 10 * 365 * 86_400

    def payment_signed_by(signer: Wallet) -> Call:
        signature = signer.sign(domains.payment(payer.address, nonce, 0, expires_at))
        terms = (payer.address, payee, 0, 0, expires_at + 1, from_hex(nonce))
        v, r, s = signature[64], signature[:32], signature[32:64]
        return token.call("receiveWithAuthorization", *terms, v, r, s)

    needed = {
        "receiveWithAuthorization": payment_signed_by(payer),
        "transfer": token.call("transfer", payer.address, 0),
        "approve": token.call("approve", payer.address, 0),
        "transferFrom": token.call("transferFrom", payer.address, payee, 0),
    }
    for function, call in needed.items():
        if why := await _failure_of(rpc, call, payee):
            return f"The token rejects {function} ({why}). If it is paused, wait. {_ADVICE}"
    if not await _failure_of(rpc, payment_signed_by(other), payee):
        return f"The token takes a payment that its payer did not sign. {_ADVICE}"
    if not await _failure_of(rpc, payment_signed_by(payer), other.address):
        return f"The token lets anybody spend a payment, which would strand it. {_ADVICE}"
    return None


async def _failure_of(rpc: Rpc, call: Call, sender: str) -> str | None:
    try:
        result = await simulate(rpc, call, sender)
    except Reverted as error:
        return error.message or "no reason given"
    # The registries' own rule.
    paid = not result or (len(result) >= 32 and any(result[:32]))
    return None if paid else "it returns false"


async def _read(token: Contract, view: str, *args: object) -> object:
    try:
        return await token.read(view, *args)
    except (Reverted, DeploymentError):
        return None
