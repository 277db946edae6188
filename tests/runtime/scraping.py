"""Reading a metrics port as Prometheus and a supervisor do."""

import contextlib

import httpx
from prometheus_client.parser import text_string_to_metric_families

from piecework.runtime.monitoring import monitored
from tests.support.commands import ROOT, free_port
from tests.support.waiting import eventually

MANUAL = (ROOT / "docs" / "reference" / "metrics.md").read_text()


def is_in_the_manual(family):
    name = family.name.removeprefix("piecework_").removesuffix("_created")
    suffix = "_total" if family.type == "counter" else ""
    return name.startswith("process_") or f"`{name}{suffix}`" in MANUAL


class Port:
    def __init__(self, number):
        self._url = f"http://127.0.0.1:{number}"

    async def get(self, path):
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as http:
            return await http.get(self._url + path)

    async def scrape(self):
        """By the name without its prefix, followed by the values of the labels."""
        families = list(text_string_to_metric_families((await self.get("/metrics")).text))
        assert [family.name for family in families if not is_in_the_manual(family)] == []
        return {
            " ".join(
                [sample.name.removeprefix("piecework_"), *sample.labels.values()]
            ): sample.value
            for family in families
            for sample in family.samples
        }

    async def shows(self, name, value):
        """The first scrape in which it does."""

        async def is_there():
            return (scraped := await self.scrape()).get(name) == value and scraped

        return await eventually(is_there, timeout=60)

    async def turns(self, reason):
        async def is_there():
            answer = await self.get("/readyz")
            assert (answer.status_code == 200) == (answer.json()["reason"] == "ready")
            return answer.json() == {"ready": reason == "ready", "reason": reason}

        await eventually(is_there, timeout=60)


@contextlib.asynccontextmanager
async def watching(part):
    async with monitored(part, number := free_port()):
        yield Port(number)


async def coin_of(chain, address):
    return int(await chain.rpc.call("eth_getBalance", address, "latest"), 16)
