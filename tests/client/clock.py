from tests.support.waiting import eventually


async def jump(node, seconds):
    """Move the chain's clock, and return once the node has noticed."""
    await node.chain.advance(seconds)
    await node.sync()
    target = await node.chain.now()

    async def noticed():
        return (await node.get("/evm/chain"))["now"] >= target - 1

    await eventually(noticed)
