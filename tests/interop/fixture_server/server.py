"""The handlers that both eras share."""

import mcp_types as types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.shared.exceptions import MCPError

from .calls import InputRequired
from .content import PROMPTS, RESOURCES, TEMPLATE, read_resource
from .tools import tool_result


class FixtureServer(Server):
    def __init__(self, call_type, tools, **handlers):
        self.call_type = call_type
        self.tools = tools
        resources = [{"uri": uri, "name": uri, "description": "A fixed resource"} for uri in RESOURCES]
        super().__init__(
            "fixture",
            version="1",
            on_list_tools=_answer(types.ListToolsResult, tools=_definitions(tools)),
            on_list_prompts=_answer(types.ListPromptsResult, prompts=_definitions(PROMPTS)),
            on_list_resources=_answer(types.ListResourcesResult, resources=resources),
            on_list_resource_templates=_answer(
                types.ListResourceTemplatesResult, resourceTemplates=[TEMPLATE]
            ),
            on_completion=_answer(types.CompleteResult, completion={"values": ["paris", "park"]}),
            on_set_logging_level=_answer(types.EmptyResult),
            on_call_tool=self._call_tool,
            on_get_prompt=self._get_prompt,
            on_read_resource=_read_resource,
            **handlers,
        )

    def create_initialization_options(self):
        return super().create_initialization_options(
            NotificationOptions(prompts_changed=True, tools_changed=True)
        )

    async def _call_tool(self, context, params):
        return await self._run(self.tools, context, params, tool_result)

    async def _get_prompt(self, context, params):
        return await self._run(PROMPTS, context, params, _prompt_result)

    async def _run(self, table, context, params, to_result):
        if params.name not in table:
            raise MCPError(-32602, f"Nothing is named {params.name}")
        _, function = table[params.name]
        try:
            return {"resultType": "complete"} | to_result(await function(self.call_type(context, params)))
        except InputRequired as question:
            return question.result


def _definitions(table):
    return [definition for definition, _ in table.values()]


def _answer(result_type, **fields):
    result = result_type.model_validate(fields)

    async def handler(context, params):
        return result

    return handler


def _prompt_result(blocks):
    return {"messages": [{"role": "user", "content": block} for block in blocks]}


async def _read_resource(context, params):
    return types.ReadResourceResult(contents=[{"uri": params.uri, **read_resource(params.uri)}])
