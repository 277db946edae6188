"""Random well-typed expressions, over values that sit on the edges of their types."""

import json
import re

import eth_abi

from tests.conditions.engine import ECHO, planted, returning
from tests.conditions.jobs import word

ONE = 10**18
UINTS = [0, 1, 2, 7, ONE - 1, ONE, 2**128, 2**255 // ONE, 2**255 - 1, 2**255, 2**256 - 1]
INTS = [
    0,
    1,
    -1,
    7,
    -7,
    ONE,
    -ONE,
    3 * ONE // 2,
    -ONE // 2,
    2**128,
    -(2**127),
    2**255 - 1,
    -(2**255),
]
TEXTS = ["", "a", "ab", "é", "ab" * 15 + "a", "ab" * 16, "ab" * 40]
NUMBERS = ("uint", "int", "decimal")

FORMS = {
    "uint": [
        *(f"(<uint> {op} <uint>)" for op in ("+", "-", "*", "//", "%")),
        *("min(<uint>, <uint>)", "max(<uint>, <uint>)", "uint(sqrt(<uint>))"),
        *("uint(<int>)", "uint(<decimal>)", "(<uint> if <bool> else <uint>)"),
    ],
    "int": [
        *(f"(<int> {op} <int>)" for op in ("+", "-", "*", "//", "%")),
        *("min(<int>, <int>)", "max(<int>, <int>)", "sqrt(<int>)", "abs(<int>)", "(-<int>)"),
        *("int(<uint>)", "int(<decimal>)", "int(floor(<decimal>))", "int(ceil(<decimal>))"),
    ],
    "decimal": [
        *(f"(<decimal> {op} <decimal>)" for op in ("+", "-", "*", "/", "//", "%")),
        *("(<uint> / <uint>)", "(<int> / <int>)", "(<uint> * <decimal>)", "decimal(<int>)"),
        *("min(<decimal>, <decimal>)", "sqrt(<decimal>)", "abs(<decimal>)", "(-<decimal>)"),
    ],
    "bool": [
        *(f"(<{t}> {op} <{t}>)" for t in NUMBERS for op in ("<", "<=", ">", ">=", "==", "!=")),
        *("(<bool> and <bool>)", "(<bool> or <bool>)", "(not <bool>)") * 3,
        *("(<string> in <string>)", "(<string> == <string>)", "(<string> not in <string>)"),
        *("<string>.startswith(<string>)", "<string>.endswith(<string>)", "(<address> != owner)"),
    ],
    "string": ["(<string> if <bool> else <string>)"],
    "address": ["(<address> if <bool> else account)"],
}


class World:
    """The `vars` of a job, some of which cannot be read, and expressions over them."""

    def __init__(self, random):
        self.random, self.vars = random, {}
        self.names = {
            "uint": ["now", "block", "runs", "balance(owner)"],
            "int": [],
            "decimal": [],
            "bool": ["True", "False"],
            "string": [],
            "address": ["owner", "account"],
        }
        for _ in range(3):
            self._read("uint", "uint256", word(random.choice(UINTS)))
            self._read("int", "int256", word(random.choice(INTS)))
        self._read("string", "string", eth_abi.encode(["string"], [random.choice(TEXTS)]))
        self._read("bool", "bool", word(random.choice([0, 1, 1, 2])))
        self._read("address", "address", word(random.choice([5, 2**160 - 1, 2**160])))
        self._read("uint", "uint256", random.choice([None, b"", bytes(31), word(3) + b"more"]))
        self.vars["echo"] = {
            "read": planted(ECHO),
            "function": "echo(uint256,int64)(uint256,int256)",
            "args": [f"={self.expression('uint', 1)}", "=int(block) - 500"],
            "field": 0,
        }
        self.names["uint"].append("echo")

    def _read(self, kind, returns, returned):
        name = f"v{len(self.vars)}"
        self.vars[name] = {"read": returning(returned), "function": f"get()({returns})"}
        self.names[kind].append(name)

    def expression(self, kind, depth):
        if depth == 0:
            return self._leaf(kind)
        form = self.random.choice(FORMS[kind])
        return re.sub(
            r"<(\w+)>", lambda hole: self.expression(hole[1], self.random.randrange(depth)), form
        )

    def _leaf(self, kind):
        choose = self.random.choice
        if self.names[kind] and (kind not in (*NUMBERS, "string") or self.random.random() < 0.4):
            return choose(self.names[kind])
        if kind == "string":
            return json.dumps(choose(TEXTS))
        edges = UINTS if kind == "uint" else INTS
        modest = self.random.randrange(0 if kind == "uint" else -(10**20), 10**20)
        number = choose([choose(edges), modest, modest % 10])
        return f"decimal({number}e-18)" if kind == "decimal" else f"{kind}({number})"
