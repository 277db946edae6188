"""A `compute:` call, as the three ordinary calls that pay for its order and post it."""

import re
from dataclasses import dataclass

from eth_abi.abi import decode, encode

from piecework.conditions.definition import Definition
from piecework.conditions.job import Calldata, CallSpec
from piecework.conditions.language.expressions import BUILT_IN
from piecework.conditions.language.operators import arithmetic
from piecework.conditions.language.signatures import parse_function
from piecework.conditions.language.types import address, number
from piecework.conditions.program import Op, Term
from piecework.conditions.source.document import Place
from piecework.protocol.ids import CID_PATTERN, job_id_of
from piecework.protocol.jobs import Order

_ORDER = "(bytes32,uint32,uint32,uint128,uint128,uint32,uint32,uint32,uint64,bytes)"
_POST = f"postAsSender({_ORDER},uint256)"
# After the selector, the two words of the head, and the eight fields before it.
_EXPIRES_AT = 4 + 32 * (2 + 8)
_POSTED_LOCATION = re.compile(
    re.escape(parse_function(_POST).selector) + b".{0,512}?(%s)" % CID_PATTERN.strip("^$").encode(),
    re.DOTALL,
)
# The order's first field, after the two words of the head.
_POSTED_COMMITMENT = re.compile(
    re.escape(parse_function(_POST).selector) + b"(?=.{64}(.{32}))", re.DOTALL
)


@dataclass(frozen=True, slots=True)
class SealedOrder:
    """The order expires `lifetime` seconds after the run, whatever its `expires_at` says."""

    order: Order
    task_cid: str
    max_escrow: int
    lifetime: int


def posting_calls(
    sealed: SealedOrder, usdc: str, job_registry: str, place: Place
) -> list[CallSpec]:
    order = (*sealed.order.values[:-1], 0, sealed.task_cid.encode())
    expiry = arithmetic("+", BUILT_IN["now"], number(sealed.lifetime))
    steps = [
        (usdc, Calldata(_encoded("approve(address,uint256)", job_registry, sealed.max_escrow))),
        (job_registry, Calldata(_encoded("deposit(uint256)", sealed.max_escrow))),
        (
            job_registry,
            Calldata(_encoded(_POST, order, sealed.max_escrow), ((_EXPIRES_AT, expiry),)),
        ),
    ]
    return [CallSpec(address(to), number(0), data, place) for to, data in steps]


def sealed_orders(definition: Definition) -> list[SealedOrder]:
    """Return the orders that `posting_calls` put in a definition, in their order."""
    post, orders = parse_function(_POST), []
    for call in (call for execution in definition.executions for call in execution.calls):
        data = call.template.data
        match call.program:
            case (_, _, Term(Op.ADD, (_, Term(Op.PUSH, _, lifetime)))) if data[:4] == post.selector:
                (*order, cid), escrow = decode(list(map(str, post.inputs.members)), data[4:])
                orders.append(
                    SealedOrder(Order(*order), cid.decode(errors="replace"), escrow, lifetime)
                )
    return orders


def posted_locations(definition: bytes) -> list[bytes]:
    """Each stands whole in the calldata of its post. One that another call names is left out."""
    return list(dict.fromkeys(_POSTED_LOCATION.findall(definition)))


def posted_jobs(definition: bytes, account: str) -> set[str]:
    """The ids that its posts will have."""
    return {job_id_of(account, c) for c in _POSTED_COMMITMENT.findall(definition)}


def _encoded(signature: str, *args: object) -> bytes:
    function = parse_function(signature)
    return function.selector + encode(list(map(str, function.inputs.members)), args)
