"""Making jobs' reads as the next block would, many in each request."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from piecework.chain.codec import Codec
from piecework.chain.contracts import Call, creation, in_next_block
from piecework.chain.pacing import all_of
from piecework.chain.policy import MAX_TRANSACTION_GAS
from piecework.chain.rpc import ChainError, Reverted, Rpc, RpcError
from piecework.conditions.definition import MAX_ANSWER, MAX_GAS, MAX_RESOLVER_DATA
from piecework.conditions.evaluator import Request
from piecework.protocol.ids import ZERO_ADDRESS, from_hex

MAX_READS = 128
# Creation code may have 49,152 bytes, and the lens's own are among them.
_MAX_BYTES = 44_000
_BYTES_BESIDE_DATA = 224
# A boolean, an offset and a length come first.
_LONGEST_CHECK = 96 + MAX_RESOLVER_DATA
_FIELDS = [{"name": "", "type": name} for name in ("bool", "uint256", "bytes")]
_ANSWERS = Codec([{"name": "", "type": "tuple[]", "components": _FIELDS}])


@dataclass(frozen=True, slots=True)
class OffChain:
    """A resolver's check that is only ever simulated, with a `tx.origin` of zero."""

    request: Request


Question = Request | OffChain


class Answer(NamedTuple):
    data: bytes | None
    """None if the read reverts."""
    gas_used: int


class Reader:
    def __init__(self, rpc: Rpc, interpreter: str, origin: str) -> None:
        self._rpc = rpc
        self._interpreter = interpreter
        self._origin = origin

    async def read(self, questions: Iterable[Question]) -> dict[Question, Answer]:
        async def to_the_end(group: list[Question]) -> dict[Question, Answer]:
            answers: dict[Question, Answer] = {}
            while len(answers) < len(group):
                answers |= await self._ask(group[len(answers) :])
            return answers

        parts = await all_of(map(to_the_end, _groups(dict.fromkeys(questions))))
        return {question: answer for part in parts for question, answer in part.items()}

    async def read_some(self, questions: Iterable[Question]) -> dict[Question, Answer]:
        """The first of them, and as many more as one request has the room and the gas for."""
        return await self._ask(next(_groups(questions)))

    async def _ask(self, group: Sequence[Question]) -> dict[Question, Answer]:
        origin = ZERO_ADDRESS if isinstance(group[0], OffChain) else self._origin
        reads = [
            (r.account or ZERO_ADDRESS, r.target, min(r.gas, MAX_GAS), r.data)
            for r in map(_request_in, group)
        ]
        lens = creation("AutomationLens", self._interpreter, reads)
        try:
            await self._call(lens, origin, MAX_TRANSACTION_GAS)
            results = None
        except Reverted as answered:
            results = _results_in(answered.data)
        except RpcError as error:
            if not took_too_long(error):
                raise
            return await self._ask_in_halves(group)
        if results is None:
            raise ChainError("The RPC endpoint does not pass on the data that a call reverts with.")

        # If even the first needs more gas than the endpoint allows a call, it is as if it reverted.
        answers = {group[0]: Answer(None, 0)}
        for question, (ok, gas_used, data) in zip(group, results, strict=False):
            if isinstance(question, OffChain) and len(data) == MAX_ANSWER:
                # The second call cannot be measured, so it counts as all that it may use.
                request = question.request
                answers[question] = Answer(await self._in_full(request), gas_used + request.gas)
            else:
                answers[question] = Answer(data if ok else None, gas_used)
        return answers

    async def _ask_in_halves(self, group: Sequence[Question]) -> dict[Question, Answer]:
        """Find the read that the endpoint gives up on. It is as if that burned all its gas."""
        if len(group) == 1:
            return {group[0]: Answer(None, MAX_GAS)}
        half = len(group) // 2
        answers = await self._ask(group[:half])
        return answers | await self._ask(group[half:]) if len(answers) == half else answers

    async def _in_full(self, request: Request) -> bytes | None:
        """An account cuts an answer short, and a resolver's may be longer."""
        call, gas = Call(request.target, request.data), min(request.gas, MAX_GAS) + 100_000
        try:
            return (await self._call(call, ZERO_ADDRESS, gas))[:_LONGEST_CHECK]
        except (Reverted, RpcError):
            return None

    async def _call(self, call: Call, origin: str, gas: int) -> bytes:
        request = call.as_request(origin) | {"gas": hex(gas)}
        return from_hex(await in_next_block(self._rpc, "eth_call", request))


def took_too_long(error: RpcError) -> bool:
    """Endpoints bound a call's time as well as its gas, and one slow job is enough to reach it."""
    return "timeout" in error.message.lower()


def _request_in(question: Question) -> Request:
    return question.request if isinstance(question, OffChain) else question


def _groups(questions: Iterable[Question]) -> Iterator[list[Question]]:
    """Those that have one origin and fit one request, the first question's first."""
    by_origin: dict[bool, list[Question]] = {}
    for question in questions:
        by_origin.setdefault(isinstance(question, OffChain), []).append(question)
    for alike in by_origin.values():
        group: list[Question] = []
        size = 0
        for question in alike:
            more = _BYTES_BESIDE_DATA + len(_request_in(question).data)
            if len(group) == MAX_READS or size + more > _MAX_BYTES:
                yield group
                group, size = [], 0
            group.append(question)
            size += more
        yield group


def _results_in(data: bytes) -> Sequence[tuple[bool, int, bytes]] | None:
    try:
        results: Sequence[tuple[bool, int, bytes]] = _ANSWERS.decode(data)[0]
    except ValueError:
        return None
    return results
