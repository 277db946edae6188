"""Their SDK and ours. An outcome is the answer's text, or why the job ended without one."""

import asyncio
import json

import vorq

import piecework
from piecework.protocol.jobs import Cause
from tests.support.waiting import eventually

ENDED = {"completed", "failed", "cancelled", "expired"}
CHAT_URL = "/v1/chat/completions"


async def ended(handle):
    """Their own waiting looks once a minute."""

    async def look():
        await asyncio.sleep(0.04)
        return await handle.status() in ENDED

    await eventually(look, timeout=90)
    return handle


class TheirClient:
    Refused = vorq.StateConflictError

    def __init__(self, node, folder):
        self.signer = vorq.WalletSigner("0x" + node.chain.wallet("client").secret.hex())
        self.sdk = vorq.Client(
            base_url=node.url,
            gateway=node.url,
            signer=self.signer,
            verifier=vorq.Verifier(node.url),
        )

    async def submit(self, prompt):
        return (await self.sdk.submit("chat", prompt)).id

    async def submit_open(self, prompt, rate_in, rate_out):
        """It makes an open order only if no live provider is within these rates."""
        return (
            await self.sdk.submit("chat", prompt, max_rate_in=rate_in, max_rate_out=rate_out)
        ).id

    async def cancel(self, job_id):
        await self.sdk.job(job_id).cancel()

    async def outcome(self, job_id):
        try:
            return (await (await ended(self.sdk.job(job_id))).result()).text
        except vorq.JobFailed as failure:
            return failure.error_type

    async def batch(self, prompts):
        lines = [{"body": {"model": "chat", "input": prompt}} for prompt in prompts]
        return await self.outcomes(await self.sdk.batches.submit(lines))

    async def outcomes(self, batch):
        results = {each.job_id: each for each in await (await ended(batch)).results()}
        in_order = [results[job_id] for job_id in batch.job_ids]
        return [each.type if isinstance(each, vorq.JobError) else each.text for each in in_order]


class OurClient:
    Refused = piecework.PieceworkError

    def __init__(self, node, folder):
        self.sdk = piecework.AsyncClient(node.deployment)
        self.folder = folder

    async def submit(self, prompt):
        return (await self.sdk.submit("chat", prompt)).job_id

    async def submit_open(self, prompt, **rates):
        return (await self.sdk.submit("chat", prompt, open_order=True, **rates)).job_id

    async def cancel(self, job_id):
        await self.sdk.cancel(job_id)

    async def outcome(self, job_id):
        job = await self.sdk.wait(job_id, timeout=90)
        if job.ended_because is Cause.SETTLED:
            return (await self.sdk.result(job_id)).text
        return {Cause.CANCELLED: "cancelled", Cause.FAILED: "provider_fail"}[job.ended_because]

    async def batch(self, prompts):
        """What `piecework batch run` runs."""
        source, output = self.folder / "batch.jsonl", self.folder / "output.jsonl"
        with source.open("w") as file:
            for prompt in prompts:
                body = {"model": "chat", "messages": [{"role": "user", "content": prompt}]}
                line = {"custom_id": prompt, "method": "POST", "url": CHAT_URL, "body": body}
                print(json.dumps(line), file=file)
        await self.sdk.run_batch(source, output)
        rows = {row["custom_id"]: row for row in map(json.loads, output.read_text().splitlines())}
        return [_outcome_in(rows[prompt]) for prompt in prompts]


def _outcome_in(row):
    if row["error"]:
        return row["error"]["code"]
    return row["response"]["body"]["choices"][0]["message"]["content"]
