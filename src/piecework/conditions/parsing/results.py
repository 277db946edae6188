"""Parsing of a `field` key: which return value it means, and where that is in the return data."""

from collections.abc import Sequence

from piecework.conditions.definition import MAX_RETURN_DATA, Pick, Shape
from piecework.conditions.job import ReturnValue
from piecework.conditions.language.signatures import WORD, AbiType, Function
from piecework.conditions.parsing.arguments import type_of
from piecework.conditions.source.document import DocNode, quote, suggestion

_WORDS = MAX_RETURN_DATA // WORD
_MAX_HOPS = 2


def result_of(function: Function, keys: dict[str, DocNode]) -> tuple[ReturnValue, AbiType]:
    """Return the value that `field` picks: an index or a name, with dots to go inside one."""
    node, abi = keys.get("field", keys["function"]), function.outputs
    if not abi.members:
        raise keys["function"].error(f"Say what the function returns, like {function}(uint256).")
    steps = node.text().strip().split(".") if "field" in keys else []
    # A lone struct or array is picked from as if its members were the results.
    lone = abi.members[0]
    if len(abi.members) == 1 and (not steps or (lone.members and steps[0] != lone.name)):
        steps.insert(0, "0")

    hops: list[int] = []
    word, is_last = 0, True
    for depth, step in enumerate(steps):
        if not abi.members:
            raise node.error(f"A {abi} has nothing inside it to pick.")
        if depth and abi.dynamic:
            hops, word = [*hops, word], 0
        members = abi.members * (abi.length or 1)
        if abi.kind == "array" and abi.length is None:
            # The contract checks no length, so only the end of the data can bound the index.
            if not is_last or members[0].dynamic:
                raise node.error(f"Items of {abi} can be picked only if they end the result.")
            members, word = members * _WORDS, 1
        index = _index(node, step, members)
        word += sum(member.head_size for member in members[:index]) // WORD
        is_last &= not any(member.dynamic for member in members[index + 1 :])
        abi = members[index]

    if abi.members:
        raise node.error(f"The result is {abi}. Pick one value with `field`, counting from 0.")
    if abi.dynamic and abi.kind != "string":
        raise node.error("A result is a number, an address, a bool, bytes1 to bytes32 or a string.")
    if len(hops) > _MAX_HOPS or max([word, *hops]) >= _WORDS:
        raise node.error(
            f"That value is out of reach: the limits are the first {MAX_RETURN_DATA:,} bytes of "
            f"return data, and {_MAX_HOPS} levels of tuples and arrays of varying size."
        )
    kind = type_of(abi)
    return ReturnValue(Pick(Shape.of(kind), tuple(hops), word), kind), abi


def _index(node: DocNode, step: str, members: Sequence[AbiType]) -> int:
    names = [member.name for member in members]
    if step and step in names:
        return names.index(step)
    if step.isdecimal() and len(step) < 9 and int(step) < len(members):
        return int(step)
    raise node.error(
        f"There is no result {quote(step)}.{suggestion(step, names)} Give an index from 0 to "
        f"{len(members) - 1}, or a name that `function` has, like f()(uint256 price, bool ok)."
    )
