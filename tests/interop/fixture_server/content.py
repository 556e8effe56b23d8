"""Content blocks, and the fixture's resources and prompts."""

import base64
import io
import json
import re
import struct
import wave
import zlib

from mcp.shared.exceptions import MCPError

from .calls import form


def _one_pixel_png():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + zlib.compress(b"\0\0"), b"IEND"]))


def _silent_wav():
    with io.BytesIO() as file:
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(bytes(16))
        return file.getvalue()


IMAGE = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(_one_pixel_png()).decode()}
AUDIO = {"type": "audio", "mimeType": "audio/wav", "data": base64.b64encode(_silent_wav()).decode()}


def text(words):
    return {"type": "text", "text": words}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": f"All of {uri}"}}


RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "Words that never change."},
    "test://static-binary": {"mimeType": "image/png", "blob": IMAGE["data"]},
    "test://watched-resource": {"mimeType": "text/plain", "text": "Words to subscribe to."},
}
TEMPLATE = {"uriTemplate": "test://template/{id}/data", "name": "record", "description": "A record, by id"}


def read_resource(uri):
    if uri in RESOURCES:
        return RESOURCES[uri]
    if record := re.fullmatch(r"test://template/([^/]+)/data", uri):
        return {"mimeType": "application/json", "text": json.dumps({"id": record[1]})}
    raise MCPError(-32602, "No such resource", {"uri": uri})


PROMPTS = {}


def prompt(name, *arguments):
    def register(function):
        declared = [{"name": argument, "required": True} for argument in arguments]
        PROMPTS[name] = ({"name": name, "description": function.__name__, "arguments": declared}, function)
        return function

    return register


@prompt("test_simple_prompt")
async def plain(call):
    return [text("Say something.")]


@prompt("test_prompt_with_arguments", "arg1", "arg2")
async def with_arguments(call):
    return [text("Compare {arg1} with {arg2}.".format_map(call.arguments))]


@prompt("test_prompt_with_embedded_resource", "resourceUri")
async def with_resource(call):
    return [embedded(call.arguments["resourceUri"]), text("Sum this up.")]


@prompt("test_prompt_with_image")
async def with_image(call):
    return [IMAGE, text("Describe this.")]


@prompt("test_input_required_result_prompt")
async def with_input(call):
    answers = await call.ask(user_context=form("About what?", context={"type": "string"}))
    return [text(f"Write about {answers['user_context'].get('content')}.")]
