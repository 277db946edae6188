"""The local evaluator, which mirrors the interpreter contract and requests reads lazily."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from piecework.conditions.arithmetic import BINARY, COMPARISONS, ON_TEXT, UNARY, fit, signed_fit
from piecework.conditions.definition import Definition, Mode, Read, Template
from piecework.conditions.errors import Fault, NoLog
from piecework.conditions.events import EventLog
from piecework.conditions.program import Op, Program, Term, short_text, signed, text_word
from piecework.conditions.return_data import outside_value, pick_value
from piecework.conditions.values import MAX_INT, MAX_UINT, MIN_INT

_NOW, _BLOCK, _RUNS = range(3)
# Sums and products, by the sign that the right operand gets, or zero for a product.
_LINEAR = {Op.ADD: 1, Op.SUB: -1, Op.MUL: 0, Op.SADD: 1, Op.SSUB: -1, Op.SMUL: 0}


class Context(NamedTuple):
    """The built-in values and the state variables that a program sees."""

    now: int
    block: int
    runs: int
    owner: str
    account: str
    variables: Sequence[int] = ()
    log: EventLog | None = None
    """The log that the companion shows, for a job with an event."""


class ReadRequest(NamedTuple):
    """A call that a read needs. Jobs that would get the same return data make equal requests."""

    mode: Mode
    target: str
    data: bytes
    gas: int
    account: str = ""  # who makes a simulated call


class Missing(Exception):
    """Evaluation needs the return data of `request`, or the outside value at index `outside`."""

    def __init__(self, request: ReadRequest | None, outside: int | None = None):
        super().__init__(request, outside)
        self.request, self.outside = request, outside


class Evaluator:
    """Evaluates one job at one block. In `results`, None stands for a revert.

    Every method raises `Missing` when it needs more, and may be called again once that is there.
    It raises `Fault` where the contract would revert.
    """

    def __init__(
        self,
        definition: Definition,
        context: Context,
        results: Mapping[ReadRequest, bytes | None],
        outside: Mapping[int, bytes | None] = MappingProxyType({}),
    ):
        self.definition, self.context = definition, context
        self._results, self._outside = results, outside
        self._before: Context | None = None  # what reads see while `until` sees the updates
        self._taken: dict[int, int] = {}
        self._faults: dict[int, Fault] = {}
        self._texts: dict[int, bytes] = {}
        # What the values so far depend on. They hold until one of these changes.
        self.requests: set[ReadRequest] = set()
        self.wake_at: int | None = None
        self.uses_block = False

    def choose(self) -> int | None:
        """Return the first execution whose condition holds. Raises `Fault` if the guard fails."""
        executions = self.definition.executions
        if len(executions) > 1:
            self._check_guard("DivisionByZero")
        for index, execution in enumerate(executions):
            if execution.when is None or self.value(execution.when):
                if len(executions) == 1:
                    self._check_guard("ConditionFalse")
                return index
        return None

    def should_stop(self) -> bool:
        stop_when = self.definition.stop_when
        return stop_when is not None and bool(self._value_of("its `stop_when`", stop_when))

    def calls(self, execution: int) -> list[tuple[str, int, bytes]]:
        """Return each target, value and calldata, as if calls changed no read and saved zero."""
        made = []
        for call in self.definition.executions[execution].calls:
            target, value, *words = map(self.value, call.program)
            made.append((_address(target), value, call.template.fill(words)))
        return made

    def resolver_check(self) -> ReadRequest:
        resolver = self.definition.resolver
        assert resolver is not None
        return self._request(Mode.SIMULATE, resolver.program, resolver.template, resolver.gas)

    def outcome(self, succeeded: bool) -> tuple[list[int], bool]:
        """Return the variables after a run, and whether `until` then holds."""
        context, until = self.context, self.definition.until
        self._before = context
        values = list(context.variables[: len(self.definition.variables)])
        try:
            for index, variable in enumerate(self.definition.variables):
                if update := variable.on_success if succeeded else variable.on_error:
                    what = f"the `{'on_success' if succeeded else 'on_error'}` of {variable.name}"
                    values[index] = self._value_of(what, update)
            self.context = context._replace(variables=values, runs=context.runs + 1)
            return values, until is not None and bool(self._value_of("its `until`", until))
        finally:
            self.context, self._before = context, None

    def read(self, index: int) -> int:
        word = self._taken.get(index)
        if word is not None:
            return word
        if index in self._faults:
            raise self._faults[index].with_traceback(None)
        try:
            value = self._take(index, self.definition.reads[index])
        except Fault as fault:
            self._faults[index] = fault
            raise
        word = self._taken[index] = value if isinstance(value, int) else self._note(value)
        return word

    def text(self, word: int) -> bytes | None:
        return self._texts.get(word) or short_text(word)

    def value(self, term: Term) -> int:
        op, args, operand = term
        if op is Op.PUSH:
            return int(operand)
        if op is Op.READ:
            return self.read(operand)
        if op in COMPARISONS:
            holds, is_signed = COMPARISONS[op]
            (a, a_rate), (b, b_rate) = self._line(args[0]), self._line(args[1])
            if is_signed:
                a, b = signed(a), signed(b)
            if a_rate or b_rate:
                self._watch(a - b, a_rate - b_rate)
            return int(holds(a, b))
        if op is Op.AND:
            return self.value(args[0]) and self.value(args[1])
        if op is Op.OR:
            return self.value(args[0]) or self.value(args[1])
        if op in BINARY:
            return BINARY[op](self.value(args[0]), self.value(args[1]))
        if op in UNARY:
            return UNARY[op](self.value(args[0]))
        match op:
            case Op.VAR:
                return self.context.variables[int(operand)]
            case Op.ENV:
                return self._environment(operand)
            case Op.UNLESS:
                return self.value(args[1] if self.value(args[0]) else args[2])
            case Op.FIT:
                return fit(self.value(args[0]), operand)
            case Op.SFIT:
                return signed_fit(self.value(args[0]), operand)
            case Op.TEXT:
                return self._note(operand)
            case Op.SAVED:
                return 0
        words = self.value(args[0]), self.value(args[1])
        left, right = map(self.text, words)
        if left is None or right is None:
            raise Fault("TextUnknown", "only the hash of a long string from an earlier run is kept")
        return int(ON_TEXT[op](left, right))

    def _check_guard(self, error_if_stopped: str) -> None:
        """Raise the `Fault` with which the job's guard would revert a run."""
        if not self.definition.guarded:
            return
        if self.should_stop():
            raise Fault(error_if_stopped, "its `stop_when` holds")
        for succeeded in self.definition.outcomes:
            self.outcome(succeeded)

    def _value_of(self, what: str, term: Term) -> int:
        try:
            return self.value(term)
        except Fault as fault:
            raise type(fault)(fault.name, f"{what} cannot be computed: {fault}") from None

    def _take(self, index: int, read: Read) -> int | bytes:
        if read.mode is Mode.OUTSIDE:
            if index not in self._outside:
                raise Missing(None, index)
            given = self._outside[index]
            if given is None or (value := outside_value(given, read.pick.shape)) is None:
                raise Fault("InputRefused", f"there is no usable outside value for {read.name}")
            return value
        request = self._request(read.mode, read.program, read.template, read.gas)
        data = self._result_of(request, read)
        if data is None:
            raise Fault("ReadFailed", f"the read {read.name} reverts or runs out of gas")
        if (value := pick_value(data, read.pick)) is None:
            problem = f"no {read.type}" if data else f"nothing: is {request.target} a contract?"
            raise Fault("ReadFailed", f"the read {read.name} returns {problem}")
        return value

    def _result_of(self, request: ReadRequest, read: Read) -> bytes | None:
        event, log = self.definition.event, self.context.log
        if event and (index := event.index_in(request.target, request.data)) is not None:
            if log is None:
                raise NoLog("ReadFailed", "it waits for a log")
            if (word := event.word(log, index)) is None:
                raise Fault("ReadFailed", f"the log has no {read.name}")
            return word
        self.requests.add(request)
        if request not in self._results:
            raise Missing(request)
        return self._results[request]

    def _request(self, mode: Mode, program: Program, template: Template, gas: int) -> ReadRequest:
        context, self.context = self.context, self._before or self.context
        try:
            target, *words = map(self.value, program)
        finally:
            self.context = context
        account = self.context.account if mode is Mode.SIMULATE else ""
        return ReadRequest(mode, _address(target), template.fill(words), gas, account)

    def _note(self, text: bytes) -> int:
        word = text_word(text)
        self._texts[word] = text
        return word

    def _environment(self, which: int) -> int:
        if which == _NOW:
            self._wake_in(1)
        self.uses_block |= which == _BLOCK
        value = self.context[which]
        assert isinstance(value, int | str)
        return int(value, 16) if isinstance(value, str) else value

    def _line(self, term: Term) -> tuple[int, int]:
        """Return a term's word, and how much it grows each second.

        This is what lets `now - updated < 3600` sleep. Any other use of `now` goes through
        `value`, which wakes the job a second later.
        """
        op, args, operand = term
        if op is Op.ENV and operand == _NOW:
            return self.context.now, 1
        if op not in _LINEAR:
            return self.value(term), 0
        (a, a_rate), (b, b_rate) = self._line(args[0]), self._line(args[1])
        if a_rate or b_rate:
            sign, is_signed = _LINEAR[op], op >= Op.SADD
            x, y = (signed(a), signed(b)) if is_signed else (a, b)
            if not sign and a_rate and b_rate:
                self._wake_in(1)
            result = x + sign * y if sign else x * y
            rate = a_rate + sign * b_rate if sign else a_rate * y + b_rate * x
            # Where it starts or stops overflowing, and where its word changes sign.
            for edge in (MIN_INT, 0, MAX_INT) if is_signed else (0, MAX_INT, MAX_UINT):
                self._watch(result - edge, rate)
            return BINARY[op](a, b), rate
        return BINARY[op](a, b), 0

    def _watch(self, gap: int, rate: int) -> None:
        """Wake when `gap` next changes its sign, zero being a sign of its own."""
        if rate and gap * rate <= 0:
            self._wake_in(max(1, -(gap // rate)))

    def _wake_in(self, seconds: int) -> None:
        time = self.context.now + seconds
        if time < 2**64 and (self.wake_at is None or time < self.wake_at):
            self.wake_at = time


def _address(word: int) -> str:
    return f"0x{fit(word, 160):040x}"
