"""Calldata for a single call, whose function and arguments are written as in a job file."""

from collections.abc import Sequence
from datetime import UTC

from piecework.conditions.language.signatures import AbiType
from piecework.conditions.parsing.arguments import function_call
from piecework.conditions.parsing.functions import function_of
from piecework.conditions.parsing.variables import Variables
from piecework.conditions.source.document import DocNode, Place
from piecework.conditions.source.python_values import read_python
from piecework.conditions.source.yaml_text import read_yaml
from piecework.protocol.errors import InvalidInput


def encode_call(function: str, args: Sequence[object] = ()) -> bytes:
    """Return a call's calldata. An array or a tuple is a list, or text such as `[1, 2]`."""
    signature = read_python(function, "function")
    inputs = function_of(signature).inputs.members
    types = [*inputs, *[None] * len(args)]
    nodes = [_argument(arg, types[i], f"args[{i}]") for i, arg in enumerate(args)]
    keys = {"function": signature, "args": DocNode(nodes, Place(path="args"))}
    _, calldata = function_call(keys, Variables.read(None, UTC))
    if calldata.holes:
        raise InvalidInput("Only a job can compute an argument on chain. Give the value itself.")
    return calldata.template


def _argument(arg: object, abi: AbiType | None, path: str) -> DocNode:
    if isinstance(arg, str) and abi and abi.members:
        return read_yaml(arg, path)
    node = read_python(arg, path)
    return DocNode(node.value, node.place, verbatim=True)
