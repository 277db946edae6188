"""Automations and their runs. The node only reads them: owners and keepers go to the chain."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Request, Response

from piecework.automation.state import AutomationState, AutomationStatus, RunRecord
from piecework.chain.registries.compiled import revert_reason
from piecework.conditions import decode_metadata
from piecework.node.app import Node
from piecework.node.automations import automation_queries
from piecework.node.blobs.api.uploads import is_funded
from piecework.node.blobs.blob_queries import NewBlob
from piecework.node.errors import invalid, not_found
from piecework.node.http.callers import place_in, reading_chain
from piecework.node.http.openapi import takes
from piecework.node.http.requests import Paged, ReadyNode, json_object, parse
from piecework.node.http.responses import answer, listing
from piecework.protocol.container import BadContainer, commitment_of
from piecework.protocol.ids import cid_of, job_id_of
from piecework.protocol.wire import automations as wire
from piecework.protocol.wire.base import MAX_JSON_INT, MAX_OPS_BODY, Address

router = APIRouter(tags=["automations"])

AutomationId = Annotated[int, Path(ge=0, le=MAX_JSON_INT)]


@router.get("/v1/automations", response_model=wire.Automations)
async def list_automations(
    node: ReadyNode,
    request: Request,
    page: Paged,
    owner: Annotated[Address | None, Query()] = None,
    status: wire.StatusName | None = None,
    order: Literal["oldest", "newest"] = "oldest",
) -> Response:
    now = await node.clock.now()
    async with place_in(node.limits.searches, request):
        jobs = await node.database.search(
            automation_queries.page,
            now,
            owner=owner,
            status=None if status is None else AutomationStatus[status.upper()],
            newest_first=order == "newest",
            limit=page.size,
            offset=page.offset,
        )
    views = [wire.Automation(**_fields_of(job, now)) for job in jobs]
    body = wire.Automations(automations=views, as_of_block=node.block)
    return listing(node, body, "automations", page)


@router.get("/v1/automations/{automation_id}", response_model=wire.OneAutomation)
async def get_automation(node: ReadyNode, automation_id: AutomationId) -> Response:
    job = await _find(node, automation_id)
    view = wire.OneAutomation(
        **_fields_of(job, await node.clock.now()),
        definition=job.definition,
        metadata=job.metadata,
        variables=[str(word) for word in job.variables],
        as_of_block=node.block,
    )
    return answer(node, view)


@router.get("/v1/automations/{automation_id}/runs", response_model=wire.Runs)
async def list_runs(
    node: ReadyNode, automation_id: AutomationId, page: Paged, request: Request
) -> Response:
    """Newest first."""
    await _find(node, automation_id)
    async with place_in(node.limits.searches, request):
        runs = await node.database.search(
            automation_queries.runs, automation_id, page.size, page.offset
        )
    body = wire.Runs(runs=[_run_view(run) for run in runs], as_of_block=node.block)
    return listing(node, body, "runs", page)


@router.post(
    "/v1/automations/{automation_id}/containers",
    response_model=wire.ContainerKept,
    openapi_extra=takes(wire.AutomationContainer),
)
async def keep_container(
    node: ReadyNode, automation_id: AutomationId, request: Request
) -> Response:
    """Store the payload of a compute job that this pending automation will start."""
    body = await json_object(request, MAX_OPS_BODY)
    container = parse(wire.AutomationContainer, body, node).container
    try:
        cid, c = cid_of(container), commitment_of(container)
    except BadContainer as fault:
        raise invalid(str(fault), fault.code, "container") from None

    async with reading_chain(node, request, 3):
        await node.follower.catch_up()
    job, now = await _find(node, automation_id), await node.clock.now()
    if job.status_at(now) is not AutomationStatus.PENDING:
        raise invalid(f"Automation {job.id} has ended.", "automation_ended")
    job_id = job_id_of(job.account, c)
    if job_id not in job.compute_jobs or cid.encode() not in automation_queries.locations_in(job):
        message = f"Automation {job.id} starts no compute job with this container."
        raise invalid(message, "unknown_container", "container")

    await node.blobs.store(NewBlob(cid, container, job.owner, await is_funded(node, job.owner)))
    retain_until = node.settings.retain_until()
    await node.database.write(automation_queries.keep_containers, [job], retain_until)
    return answer(node, wire.ContainerKept(task_cid=cid, job_id=job_id))


async def _find(node: Node, automation_id: int) -> AutomationState:
    job = await node.database.read(automation_queries.get, automation_id)
    if job is None:
        raise not_found(f"There is no automation {automation_id} on this chain.")
    return job


def _fields_of(job: AutomationState, now: int) -> dict[str, Any]:
    text = decode_metadata(job.metadata)
    as_stored = ("id", "owner", "account", "revision", "created_at", "expires_at", "budget")
    counts = ("runs", "failures", "last_run_at")
    return {name: getattr(job, name) for name in (*as_stored, *counts)} | {
        "status": job.status_at(now).name.lower(),
        "ended_because": job.cause.name.lower() if job.ended else None,
        "name": text.name or None,
        "description": text.description or None,
        "labels": text.labels,
        "compute_jobs": job.current_compute_jobs,
    }


def _run_view(run: RunRecord) -> wire.Run:
    fields = {name: getattr(run, name) for name in wire.Run.model_fields if name != "reason"}
    return wire.Run(**fields, reason=revert_reason(run.revert_data))
