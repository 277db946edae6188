"""Makes a Safe's batch revert if another batch has created automations since it was planned.

The registry refuses a repeated update, but takes any number of equal jobs. So batches that create
are counted, in the owner's allowance of the payment token to itself. Only the owner can write that,
and it lets nobody else spend.
"""

from piecework.chain.abi.calls import Call
from piecework.chain.rpc.contract import Contract
from piecework.client.automations.registry import AutomationRegistry
from piecework.conditions import Facts, build_job, compile_job
from piecework.conditions.encoding.encoder import stop_when_pointer


async def guard_calls(registry: AutomationRegistry, owner: str) -> tuple[Call, Call]:
    """Return a call that reverts unless the count is still today's, and one that raises it."""
    token = registry.payment_token
    count = await registry.read_token(token, "allowance", owner, owner)
    program = _requiring(count, token, owner)
    address = await registry.contract.read("interpreter")
    context = (0, 0, owner, owner, owner, 0, 0, 0, 0, stop_when_pointer(program))
    interpreter = Contract(registry.rpc, "AutomationInterpreter", address)
    return (
        interpreter.call("evaluate", context, program, b"", []),
        registry.token(token).call("approve", owner, (count + 1) % 2**256),
    )


def _requiring(count: int, token: str, owner: str) -> bytes:
    """Return a definition whose `stop_when` divides by zero at any other count."""
    allowance = "allowance(address,address)(uint256)"
    job = build_job(
        duration="1s",
        reward="1",
        vars={"count": {"read": token, "function": allowance, "args": [owner, owner]}},
        stop_when=f"1 // (1 if count == {count} else 0) == 1",
        calls=[{"to": owner, "value": 1}],
    )
    return compile_job(job, Facts(now=0, decimals=0)).definition
