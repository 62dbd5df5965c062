"""This middleware guards every path of a server. transformers' has no key, and vLLM's own guards only `/v1`."""

import os
import secrets
from typing import Any

from starlette.responses import JSONResponse

KEY_VARIABLE = "POSTTRAIN_API_KEY"
HEALTH = "/health"


class RequireKey:
    def __init__(self, app: Any) -> None:
        self.app, self.expected = app, f"Bearer {os.environ[KEY_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        guarded = scope["type"] != "lifespan" and scope["path"] != HEALTH
        if guarded and not secrets.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self.expected):
            error = {"message": "The API key is missing or wrong.", "type": "invalid_request_error"}
            await JSONResponse({"error": error}, 401)(scope, receive, send)
        else:
            await self.app(scope, receive, send)
