"""The tasks extension, which the SDK leaves to the server, and the tools that use it."""

import asyncio
import functools
import uuid
from datetime import UTC, datetime
from typing import Any

import mcp_types as types
from mcp import Method
from mcp.shared.exceptions import MCPError
from pydantic import ConfigDict

from .calls import form, missing_capability, wire
from .tools import ASK_NAME, FAILURE, STRING, tool, tool_result

EXTENSION = "io.modelcontextprotocol/tasks"
TASK_TOOLS = {}
task_tool = functools.partial(tool, into=TASK_TOOLS)
_tasks = {}


class Task:
    def __init__(self, work):
        self.id = uuid.uuid4().hex
        self.created_at = self.updated_at = datetime.now(UTC).isoformat()
        self.questions = {}
        self.outcome = None
        self.running = asyncio.create_task(self._run(work))
        _tasks[self.id] = self

    async def _run(self, work):
        try:
            result = {"resultType": "complete", **tool_result(await work(self))}
            self.end(status="completed", result=result)
        except MCPError as failure:
            self.end(status="failed", error=wire(failure.error))

    def end(self, **outcome):
        if self.outcome is None:
            self.outcome = outcome
            self.updated_at = datetime.now(UTC).isoformat()

    async def ask(self, **requests):
        answers = {key: asyncio.get_running_loop().create_future() for key in requests}
        self.questions = {key: (request, answers[key]) for key, request in requests.items()}
        return {key: await answer for key, answer in answers.items()}

    def describe(self):
        waiting = {key: wire(request) for key, (request, _) in self.questions.items()}
        progress = (
            {"status": "input_required", "inputRequests": waiting} if waiting else {"status": "working"}
        )
        return {
            "taskId": self.id,
            "createdAt": self.created_at,
            "lastUpdatedAt": self.updated_at,
            "ttlMs": 600_000,
            "pollIntervalMs": 100,
            **(self.outcome or progress),
        }


def _takes_tasks(context):
    return EXTENSION in (context.session.client_capabilities.extensions or {})


def _require_tasks(context):
    if not _takes_tasks(context):
        raise missing_capability({"extensions": {EXTENSION: {}}})


def _start(call, work):
    _require_tasks(call.context)
    return {"resultType": "task", **Task(work).describe()}


@task_tool("slow_compute", seconds={"type": "number"}, label=STRING)
async def sleep(call):
    async def work(task):
        await asyncio.sleep(call.arguments["seconds"])
        return f"Finished {call.arguments.get('label')}."

    return _start(call, work) if _takes_tasks(call.context) else await work(None)


@task_tool("failing_job")
async def fail_as_a_tool(call):
    async def work(task):
        return FAILURE

    return _start(call, work)


@task_tool("protocol_error_job")
async def fail_as_a_server(call):
    async def work(task):
        raise MCPError(-32603, "This job always crashes.")

    return _start(call, work)


@task_tool("confirm_delete", filename=STRING)
async def ask_within_a_task(call):
    async def work(task):
        return str(await task.ask(confirm=form("Delete it?", confirm={"type": "boolean"})))

    return _start(call, work)


@task_tool("multi_input")
async def ask_two_within_a_task(call):
    async def work(task):
        return str(await task.ask(first=ASK_NAME, second=ASK_NAME))

    return _start(call, work)


@task_tool("test_tool_with_task")
async def ask_then_start_a_task(call):
    answers = await call.ask(user_name=ASK_NAME, with_state=True)

    async def work(task):
        return str(answers)

    return _start(call, work)


class TaskParams(types.RequestParams):
    task_id: str
    input_responses: dict[str, Any] | None = None


class TaskResult(types.Result):
    model_config = ConfigDict(extra="allow")


def _find(context, params):
    _require_tasks(context)
    if params.task_id not in _tasks:
        raise MCPError(-32602, "No such task")
    return _tasks[params.task_id]


async def _get(context, params):
    return TaskResult(**_find(context, params).describe())


async def _update(context, params):
    task = _find(context, params)
    for key, answer in (params.input_responses or {}).items():
        if key in task.questions:
            task.questions.pop(key)[1].set_result(answer)
    return TaskResult()


async def _cancel(context, params):
    task = _find(context, params)
    task.end(status="cancelled")
    task.questions = {}
    task.running.cancel()
    return TaskResult()


def add_tasks(server):
    server.extensions[EXTENSION] = {}
    for name, handler in {"tasks/get": _get, "tasks/update": _update, "tasks/cancel": _cancel}.items():
        server.add_method(Method(name, TaskParams, TaskResult, name_param="taskId"), handler)
