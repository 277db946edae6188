"""A proxy in front of anvil that answers as one of the clients in `clients.py` does."""

from dataclasses import replace
from functools import partial

import rlp
from eth_account import Account

from piecework.chain.abi.artifacts import revert_reason
from piecework.protocol.ids import from_hex, keccak, to_hex
from tests.support.clients import ETHER, HARDHAT
from tests.support.http import Reply
from tests.support.proxy import FaultyProxy, Request, rpc_error

_ANVIL_WORDINGS = {
    "already imported": "known",
    "nonce too low": "nonce_low",
    "replacement transaction underpriced": "replacement",
    "insufficient funds": "funds",
    "less than block base fee": "base_fee",
    "intrinsic gas too low": "intrinsic_gas",
}
_BLOCK_PARAMETER = {
    **dict.fromkeys(("eth_getBlockByNumber", "eth_getBlockReceipts"), 0),
    **dict.fromkeys(("eth_call", "eth_estimateGas", "eth_feeHistory"), 1),
    **dict.fromkeys(("eth_getBalance", "eth_getCode", "eth_getTransactionCount"), 1),
    "eth_getStorageAt": 2,
}
_HEIGHTS = ("number", "blockNumber", "fromBlock", "toBlock")


class ClientProxy(FaultyProxy):
    """Faults work as on any proxy, and `request.forward()` gives them the client's answer."""

    def __init__(self, upstream, client):
        super().__init__(upstream)
        self.client = client

    def configure(self, **settings):
        """Change fields of the `Client`, as the endpoint's operator could."""
        self.client = replace(self.client, **settings)

    async def _pass_on(self, kind, request):
        request.forward = partial(self._play, request)
        return await super()._pass_on(kind, request)

    async def _play(self, request):
        method, offset = request.method, self.client.height_offset
        params = _shifted(request.params, -offset)
        if (at := _BLOCK_PARAMETER.get(method, len(params))) < len(params):
            params[at] = _shifted_height(params[at], -offset)
        match method:
            case "web3_clientVersion":
                return self.client.version
            case "eth_maxPriorityFeePerGas" if self.client.suggested_tip is not None:
                return hex(self.client.suggested_tip)
            case "eth_blockNumber":
                return hex(await self._head() + offset)
            case "eth_sendRawTransaction":
                return await self._send(*params)
            case "eth_call" | "eth_estimateGas":
                return await self._call(method, *params)
            case "eth_getBlockByNumber" | "eth_getBlockByHash":
                result = await self._block(method, *params)
            case "eth_getLogs":
                result = await self._logs(*params)
            case _ if method.startswith("eth_") or self._is_hardhats(method):
                result = await self._anvil(method, *params)
            case _:
                return rpc_error(f"the method {method} does not exist/is not available", -32601)
        if self.client.has_parent_chain and method == "eth_getTransactionReceipt" and result:
            result |= {"l1BlockNumber": result["blockNumber"], "gasUsedForL1": "0x0"}
        return _shifted(result, offset)

    def _is_hardhats(self, method):
        return self.client.version == HARDHAT.version and method.startswith(("hardhat_", "evm_"))

    async def _anvil(self, method, *params):
        return await Request(method, list(params), self._upstream).forward()

    async def _head(self):
        return int(await self._anvil("eth_blockNumber"), 16)

    async def _header(self, tag):
        return await self._anvil("eth_getBlockByNumber", tag, False)

    def _error(self, name, data=None, **facts):
        code, wording = self.client.errors[name]
        message = wording.format(**facts)
        if self.client.version == HARDHAT.version:
            data = {"message": message, "data": data}
        return rpc_error(message, code, data=data)

    async def _send(self, raw):
        client, fields = self.client, rlp.decode(from_hex(raw)[1:])
        if not fields:
            return rpc_error("rlp: too few elements")
        nonce, tip, max_fee, gas, _, value = map(int.from_bytes, fields[1:7])
        fee, cap = gas * max_fee, client.tx_fee_cap
        if cap is not None and fee > cap:
            ethers = {"fee_ether": fee / ETHER, "cap_ether": cap / ETHER}
            return self._error("tx_fee_cap", fee=fee, cap=cap, **ethers)
        if tip < client.min_tip:
            return self._error("min_tip", tip=tip, min_tip=client.min_tip)

        async def rejection(name):
            sender = Account.recover_transaction(raw)
            facts = {
                "next": await self._anvil("eth_getTransactionCount", sender, "pending"),
                "balance": await self._anvil("eth_getBalance", sender, "latest"),
                "base_fee": (await self._header("pending"))["baseFeePerGas"],
            }
            facts = {name: int(number, 16) for name, number in facts.items()}
            facts |= {"sender": sender, "nonce": nonce, "gas": gas, "max_fee": max_fee}
            return self._error(name, hash=tx_hash, cost=fee + value, **facts)

        tx_hash = to_hex(keccak(from_hex(raw)))
        if "nonce_high" in client.errors:
            sender = Account.recover_transaction(raw)
            if nonce > int(await self._anvil("eth_getTransactionCount", sender, "pending"), 16):
                return await rejection("nonce_high")
        result = await self._anvil("eth_sendRawTransaction", raw)
        match _kind_of(result):
            case None:
                return result
            case "base_fee" if "base_fee" not in client.errors:
                return tx_hash  # A pool takes it. anvil's cannot, so it is as if evicted.
            case name:
                return await rejection(name)

    async def _call(self, method, call, tag="latest", state=None, block=None):
        client, overrides = self.client, {}
        if block is not None and not client.block_overrides:
            return rpc_error("trailing characters at line 1", -32602)
        price = int(call.get("maxFeePerGas") or call.get("gasPrice") or "0x0", 16)
        if not (price and client.base_fee_in_priced_calls):
            overrides["baseFeePerGas"] = "0x0"
        if price and not client.checks_balance_in_priced_calls and "from" in call:
            state = {call["from"]: {"balance": hex(2**128)}} | (state or {})
        if tag == "pending" and client.pending_ahead:
            overrides["time"] = await self._time_ahead()
        if tag == "pending" and client.has_parent_chain:
            overrides["number"] = hex(await self._head())
        result = await self._anvil(method, call, tag, state or {}, overrides | (block or {}))
        failed = isinstance(result, Reply)
        # The limit is checked first, so it holds for what a call reverts with too.
        data = (result.body["error"].get("data") or "0x") if failed else result
        size, limit = len(data) // 2 - 1, client.max_call_bytes
        if limit is not None and size > limit:
            return self._error("call_bytes", size=size, limit=limit)
        return await self._failed_call(result, call, price) if failed else result

    async def _failed_call(self, reply, call, price):
        error, gas = reply.body["error"], int(call.get("gas", "0x0"), 16)
        if error["code"] == 3 and (data := error.get("data") or "0x") != "0x":
            reason = revert_reason(from_hex(data))
            return self._error("revert", data, reason=f": {reason}" if reason else "")
        if error["code"] == 3:
            return self._error("empty_revert")
        if "outofgas" in error["message"].lower().replace(" ", ""):
            return self._error("out_of_gas", gas=gas)
        if _kind_of(reply) == "funds":
            sender = call.get("from", to_hex(bytes(20)))
            balance = int(await self._anvil("eth_getBalance", sender, "latest"), 16)
            return self._error("funds", sender=sender, balance=balance, cost=gas * price)
        return reply

    async def _time_ahead(self):
        """A real head is at most one block of 2 s old, however long anvil has been idle."""
        latest, pending = [await self._header(tag) for tag in ("latest", "pending")]
        head_time = max(int(latest["timestamp"], 16), int(pending["timestamp"], 16) - 2)
        return hex(head_time + self.client.pending_ahead)

    async def _block(self, method, tag, full):
        client = self.client
        if (tag in ("safe", "finalized") and client.finalizes_head) or (
            tag == "pending" and not client.has_pool
        ):
            tag = "latest"
        block = await self._anvil(method, tag, full)
        if not isinstance(block, dict):
            return block
        if tag == "pending":
            block["number" if client.version == HARDHAT.version else "hash"] = None
        if tag == "pending" and client.pending_ahead:
            block["timestamp"] = await self._time_ahead()
        if client.has_parent_chain:
            block["l1BlockNumber"] = block["number"]
        return block

    async def _logs(self, query):
        client, head = self.client, await self._head()
        first, last = (
            int(tag, 16) if (tag := query.get(end, "latest")).startswith("0x") else head
            for end in ("fromBlock", "toBlock")
        )
        if last > head and "logs_past_head" in client.errors:
            return self._error("logs_past_head")
        if client.max_log_blocks is not None and last - first > client.max_log_blocks:
            return self._error("log_blocks", limit=client.max_log_blocks)
        logs, limit = await self._anvil("eth_getLogs", query), client.max_logs
        if limit is not None and first < last and isinstance(logs, list) and len(logs) > limit:
            fits = int(logs[limit]["blockNumber"], 16) - 1
            return self._error("logs", limit=limit, first=first, last=fits)
        return logs


def _kind_of(result):
    message = result.body["error"]["message"].lower() if isinstance(result, Reply) else ""
    return next((name for words, name in _ANVIL_WORDINGS.items() if words in message), None)


def _shifted(value, offset):
    """A copy of parameters or of a result, with `offset` added to each height in it."""
    if isinstance(value, list):
        return [_shifted(each, offset) for each in value]
    if isinstance(value, dict) and offset:
        return {
            name: (_shifted_height if name in _HEIGHTS else _shifted)(each, offset)
            for name, each in value.items()
        }
    return value


def _shifted_height(tag, offset):
    is_height = isinstance(tag, str) and tag.startswith("0x") and len(tag) < 66
    return hex(max(0, int(tag, 16) + offset)) if is_height else tag
