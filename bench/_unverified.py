"""Lets a node serve a made-up history, which it would otherwise rebuild from the chain.

As a script, it is the `piecework` command with that change.
"""

import sys

from piecework import cli
from piecework.node.indexer import cross_check


def trust_the_index() -> None:
    async def no_difference(*_: object) -> None:
        return None

    vars(cross_check)["difference"] = no_difference


if __name__ == "__main__":
    trust_the_index()
    sys.exit(cli.main())
