"""Parsing of a `function` key: a signature, or the function's entry in a JSON ABI."""

from piecework.conditions.errors import JobFileError
from piecework.conditions.language.signatures import Function, parse_function
from piecework.conditions.source.document import DocNode, optional_text, quote
from piecework.conditions.source.yaml_text import read_yaml


def function_of(node: DocNode) -> Function:
    """Return the function that `node` names, or raise an error at its place."""
    if isinstance(node.value, str) and node.text().lstrip().startswith(("{", "[")):
        try:
            return _from_abi(read_yaml(node.text().strip().removesuffix(",")))
        except JobFileError as error:
            raise node.error(error.cause) from None
    return _from_abi(node) if isinstance(node.value, dict | list) else node.parse(parse_function)


def _from_abi(node: DocNode) -> Function:
    entries = node.one_or_more()
    if len(entries) != 1:
        raise node.error(f"This ABI has {len(entries)} entries. Give only the one function's.")
    if isinstance(entries[0].value, str):
        return entries[0].parse(parse_function)
    keys = entries[0].entries()
    if (kind := optional_text(keys, "type") or "function") != "function":
        raise node.error(f"This ABI entry is of type {quote(kind)}, and not a function.")
    if not keys.keys() >= {"name", "inputs"}:
        raise node.error(
            "Expected a signature, like transfer(address,uint256), or an ABI entry with `name` "
            "and `inputs`."
        )
    signature = (
        optional_text(keys, "name") + _members(keys["inputs"]) + _members(keys.get("outputs"))
    )
    return DocNode(signature, node.place, verbatim=True).parse(parse_function)


def _members(node: DocNode | None) -> str:
    members = []
    for item in node.items() if node else ():
        keys = item.entries()
        if not (kind := optional_text(keys, "type")):
            raise item.error("`type` is missing.")
        if kind.startswith("tuple") and "components" in keys:
            kind = _members(keys["components"]) + kind.removeprefix("tuple")
        members.append(f"{kind} {optional_text(keys, 'name')}")
    return f"({', '.join(members)})"
