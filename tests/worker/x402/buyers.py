"""x402's stock clients, in Python and in TypeScript, behind one interface."""

import asyncio
import contextlib
import json
from pathlib import Path

import httpx
from eth_account import Account
from x402 import x402Client
from x402.http.clients import x402_httpx_transport
from x402.mechanisms.evm.batch_settlement.client import BatchSettlementEvmScheme, RefundOptions
from x402.mechanisms.evm.signers import EthAccountSignerWithRPC

from tests.support.npm import npm_package

TYPESCRIPT_PACKAGES = ("@x402/fetch", "2.29.0", "@x402/evm@2.29.0", "viem@2.58.14")


class BuyerFailed(Exception):
    pass


class _Losing(httpx.AsyncHTTPTransport):
    async def handle_async_request(self, request):
        response = await super().handle_async_request(request)
        if response.status_code == 402:
            return response
        await response.aread()
        raise BuyerFailed("The response was lost.")


class PythonBuyer:
    """It reads the chain with blocking calls, which anvil answers from its own process."""

    def __init__(self, key, rpc_url, network, token):
        self._signer = EthAccountSignerWithRPC(Account.from_key(key), rpc_url)
        self._network, self._token = network, token

    async def forget(self):
        self.scheme = BatchSettlementEvmScheme(self._signer)
        self._client = x402Client().register(self._network, self.scheme)
        allowed = [{"network": self._network, "asset": self._token}]
        self._client.set_spend_controls({"allowed_assets": allowed})

    def http(self, lose=False):
        transport = (_Losing if lose else httpx.AsyncHTTPTransport)(verify=False)
        paying = x402_httpx_transport(self._client, transport)
        return httpx.AsyncClient(transport=paying, trust_env=False, timeout=60)

    async def post(self, url, body, lose=False):
        try:
            async with self.http(lose) as http:
                return await http.post(url, json=body)
        except Exception as error:
            raise BuyerFailed(str(error)) from error

    async def refund(self, url, amount=None):
        try:
            receipt = await asyncio.to_thread(self.scheme.refund, url, RefundOptions(amount))
        except RuntimeError as error:
            raise BuyerFailed(str(error)) from error
        return receipt.model_dump(by_alias=True)


class TypeScriptBuyer:
    def __init__(self, process):
        self._process = process

    async def forget(self):
        await self._ask("forget")

    async def post(self, url, body, lose=False):
        got = await self._ask("post", url=url, body=body, lose=lose)
        return httpx.Response(got["status"], headers=got["headers"], text=got["text"])

    async def refund(self, url, amount=None):
        return await self._ask("refund", url=url, amount=amount)

    async def _ask(self, command, **options):
        self._process.stdin.write(json.dumps({"command": command} | options).encode() + b"\n")
        reply = json.loads(await self._process.stdout.readline())
        if "error" in reply:
            raise BuyerFailed(reply["error"])
        return reply["result"]


@contextlib.asynccontextmanager
async def stock_buyer(language, wallet, deployment):
    key, network = f"0x{wallet.secret.hex()}", f"eip155:{deployment.chain_id}"
    rpc_url, token = deployment.rpc_url, deployment.contracts.usdc
    if language == "python":
        buyer = PythonBuyer(key, rpc_url, network, token)
        await buyer.forget()
        yield buyer
        return
    installed = await asyncio.to_thread(npm_package, *TYPESCRIPT_PACKAGES)
    settings = json.dumps({"key": key, "rpcUrl": rpc_url, "network": network, "token": token})
    script, pipe = Path(__file__).with_name("buyer.mjs"), asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        "node", script, installed, settings, stdin=pipe, stdout=pipe
    )
    try:
        yield TypeScriptBuyer(process)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
