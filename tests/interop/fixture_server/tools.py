"""The tools of both eras. The suite chooses their names; each returns text, content blocks or a result."""

import asyncio
import warnings

from mcp.server.subscriptions import InMemorySubscriptionBus, PromptsListChanged, ToolsListChanged
from mcp.shared.exceptions import MCPDeprecationWarning

from .calls import ROOTS, form, sample
from .content import AUDIO, IMAGE, embedded, text

# The suite tests logging, which the SDK deprecates.
warnings.simplefilter("ignore", MCPDeprecationWarning)

STRING = {"type": "string"}
ASK_NAME = form("Who are you?", name=STRING)
ASK_OK = form("Go ahead?", ok={"type": "boolean"})

TOOLS = {}
changes = InMemorySubscriptionBus()


def tool(tool_name, /, *, into=TOOLS, schema=None, **properties):
    def register(function):
        input_schema = schema or {"type": "object", "properties": properties}
        definition = {"name": tool_name, "description": function.__name__, "inputSchema": input_schema}
        into[tool_name] = (definition, function)
        return function

    return register


def tool_result(value):
    if isinstance(value, str):
        value = [text(value)]
    return {"content": value} if isinstance(value, list) else value


def returning(value):
    async def constant(call):
        return value

    return constant


FAILURE = {"isError": True, "content": [text("This tool always fails.")]}

tool("test_simple_text")(returning("Plain words."))
tool("test_image_content")(returning([IMAGE]))
tool("test_audio_content")(returning([AUDIO]))
tool("test_embedded_resource")(returning([embedded("test://embedded-resource")]))
tool("test_multiple_content_types")(returning([text("Three kinds:"), IMAGE, embedded("test://mixed")]))
tool("test_error_handling")(returning(FAILURE))

CONTACT_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {
        "address": {
            "$anchor": "addressDef",
            "type": "object",
            "properties": {"street": STRING, "city": STRING},
        }
    },
    "properties": {
        "name": STRING,
        "address": {"$ref": "#/$defs/address"},
        "contactMethod": {"type": "string", "enum": ["phone", "email"]},
        "phone": STRING,
        "email": STRING,
    },
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}


@tool("json_schema_2020_12_tool", schema=CONTACT_SCHEMA)
@tool("test_bound_header", region={"type": "string", "x-mcp-header": "Region"})
async def echo_arguments(call):
    return str(call.arguments)


@tool("greet", name=STRING)
async def greet(call):
    return f"Hello, {call.arguments['name']}!"


@tool("test_tool_with_progress")
async def report_progress(call):
    for done in (0, 50, 100):
        await call.context.session.report_progress(done, 100)
        # The TypeScript client drops progress that arrives together with the result.
        await asyncio.sleep(0.05)
    return "Reported."


@tool("test_logging_tool")
@tool("test_tool_with_logging")
async def log(call):
    for stage in ("begun", "half way", "done"):
        await call.context.session.send_log_message("info", stage, related_request_id=call.context.request_id)
    return "Logged."


@tool("test_trigger_tool_change")
async def announce_tools(call):
    await changes.publish(ToolsListChanged())
    return "Announced."


@tool("test_trigger_prompt_change")
async def announce_prompts(call):
    await changes.publish(PromptsListChanged())
    return "Announced."


@tool("test_missing_capability")
@tool("test_input_required_result_sampling")
@tool("test_sampling", prompt=STRING)
async def ask_the_model(call):
    answers = await call.ask(capital_question=sample(call.arguments.get("prompt", "Name a capital.")))
    return f"The model said {answers['capital_question']['content']}"


@tool("test_elicitation", message=STRING)
async def ask_for_an_account(call):
    return str(await call.ask(account=form(call.arguments["message"], username=STRING, email=STRING)))


@tool("test_elicitation_sep1034_defaults")
async def ask_with_defaults(call):
    request = form(
        "Change what is wrong.",
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    )
    return str(await call.ask(profile=request))


@tool("test_elicitation_sep1330_enums")
async def ask_with_choices(call):
    plain = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{number}", "title": f"Choice {number}"} for number in (1, 2, 3)]
    request = form(
        "Choose.",
        untitledSingle=plain,
        titledSingle={"type": "string", "oneOf": titled},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["One", "Two", "Three"]},
        untitledMulti={"type": "array", "items": plain},
        titledMulti={"type": "array", "items": {"anyOf": titled}},
    )
    return str(await call.ask(choices=request))


@tool("test_streaming_elicitation")
@tool("test_input_required_result_elicitation")
async def ask_for_a_name(call):
    return str(await call.ask(user_name=ASK_NAME))


@tool("test_input_required_result_list_roots")
async def ask_for_roots(call):
    return str(await call.ask(client_roots=ROOTS))


@tool("test_input_required_result_tampered_state")
@tool("test_input_required_result_request_state")
async def ask_with_state(call):
    return f"state-ok: {await call.ask(confirm=ASK_OK, with_state=True)}"


@tool("test_input_required_result_multiple_inputs")
async def ask_three_at_once(call):
    answers = await call.ask(
        user_name=ASK_NAME, greeting=sample("Greet."), client_roots=ROOTS, with_state=True
    )
    return str(answers)


@tool("test_input_required_result_multi_round")
async def ask_twice(call):
    first = await call.ask(step1=ASK_NAME, with_state=True)
    second = await call.ask(step2=form("Which color?", color=STRING), with_state=True)
    return str(first | second)


@tool("test_input_required_result_capabilities")
async def ask_what_the_client_can_answer(call):
    requests = {"user_name": ASK_NAME, "greeting": sample("Greet.")}
    return str(
        await call.ask(**{key: request for key, request in requests.items() if call.can_answer(request)})
    )
