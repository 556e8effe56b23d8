import sys

import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse

from . import legacy, modern


def only(era):
    """The SDK serves both eras at once, which would hide a request that the gateway failed to translate."""
    application = era.application()

    async def guarded(scope, receive, send):
        respond = application
        if scope["type"] == "http":
            request = Request(scope, receive)
            if error := era.refusal(request.headers.get("mcp-protocol-version")):
                message = await request.json() if request.method == "POST" else {}
                respond = JSONResponse({"jsonrpc": "2.0", "id": message.get("id"), "error": error}, 400)
        await respond(scope, receive, send)

    return guarded


era, port = sys.argv[1:]
uvicorn.run(
    only({"modern": modern, "legacy": legacy}[era]),
    host="127.0.0.1",
    port=int(port),
    log_level="warning",
    timeout_graceful_shutdown=0,
)
