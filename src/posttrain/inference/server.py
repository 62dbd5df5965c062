"""This is transformers' own server, given the prompts and the reply parser with which posttrain trains.

Its own handler reads tool calls for Qwen alone and with every argument as text, loses the reasoning, lets a
message's control tokens through, and ignores a request's temperature unless the model samples by default.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse, StreamingResponse
from transformers import GenerationConfig
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState

from posttrain.chat.parsing import Message, ToolCall
from posttrain.chat.render import Renderer
from posttrain.chat.streaming import Parts, split_reply
from posttrain.distributed.mesh import device
from posttrain.inference.api_key import HEALTH, RequireKey
from posttrain.inference.cache import new_cache
from posttrain.model.kernels.selection import choose_kernels
from posttrain.model.load import load_model
from posttrain.model.pointwise import GATED_FAMILIES
from posttrain.recipe.common import as_list
from posttrain.sizing.dims import context_length
from posttrain.utils.errors import InputError

PATHS = ("/v1/chat/completions", "/v1/models", HEALTH)
"""The server's other paths would load any model that a client names, or pass over the limits below."""
SAMPLING = {
    "temperature": (0, 100),
    "top_p": (1e-6, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 100),
}
"""A request may set these, within these limits."""
MAX_NEW_TOKENS = 16384
# The server would ignore these, or give them another meaning, so only their neutral values are taken.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "parallel_tool_calls": (True,),
} | dict.fromkeys(("logprobs", "presence_penalty", "frequency_penalty", "functions", "generation_config"), (0, []))


class _OneModel(ModelManager):
    """It is loaded as every step loads it, which of a multimodal model takes the text part."""

    def __init__(self, folder: Path, name: str, max_length: int | None) -> None:
        self.force_model, self.model, self.renderer = name, load_model(folder), Renderer(folder)
        self.positions = min(filter(None, [max_length, context_length(folder)]), default=2**31)
        choose_kernels(self.model, device())
        stops = {"eos_token_id": self.renderer.stop_ids, "pad_token_id": self.renderer.stop_ids[0]}
        self.model.generation_config = GenerationConfig(do_sample=True, top_k=0, **stops)

    def load_model_and_processor(self, *_: Any) -> tuple[Any, Any]:
        return self.model, self.renderer.tokenizer

    def get_gen_models(self) -> list[dict[str, Any]]:
        return [{"id": self.force_model, "object": "model", "created": 0, "owned_by": "posttrain"}]

    def shutdown(self) -> None:
        return


def _message(given: dict[str, Any]) -> Message:
    content = given.get("content") or ""
    if not isinstance(content, str) and any(part["type"] != "text" for part in content):
        raise InputError("this server reads text only")
    message = {
        "role": "system" if given["role"] == "developer" else given["role"],
        "content": content if isinstance(content, str) else "\n".join(part["text"] for part in content),
        "reasoning_content": given.get("reasoning_content") or given.get("reasoning") or "",
    }
    functions = [call["function"] for call in given.get("tool_calls") or []]
    calls = [{"function": each | {"arguments": json.loads(each["arguments"] or "{}")}} for each in functions]
    return message | ({"tool_calls": [{"type": "function"} | call for call in calls]} if calls else {})


class _Reply:
    """This follows one generation, which goes on in the server's thread."""

    def __init__(self, handler: "_ChatHandler", body: dict[str, Any], request_id: str) -> None:
        self.id, self.renderer, model = request_id, handler.model_manager.renderer, handler.model_manager.model
        self.name = body["model"]
        self.tools = None if body.get("tool_choice") == "none" else body.get("tools")
        self.stops = [str(stop) for stop in as_list(body.get("stop")) if stop]
        thinking = body["reasoning_effort"] != "none" if body.get("reasoning_effort") else handler.thinking
        thinking = (body.get("chat_template_kwargs") or {}).get("enable_thinking", thinking)
        self.prompt = self.renderer.prompt(list(map(_message, body["messages"])), body.get("tools"), thinking)
        if (room := handler.model_manager.positions - len(self.prompt)) < 1:
            raise InputError(
                f"the prompt takes {len(self.prompt)} tokens, and the context is {room + len(self.prompt)}"
            )
        self.limit = min(room, body.get("max_completion_tokens") or body.get("max_tokens") or MAX_NEW_TOKENS)
        if self.limit < 1:
            raise InputError("max_tokens must be at least 1")
        config = handler.generation_config(body, self.limit)
        ids = torch.tensor([self.prompt], device=model.device)
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if model.config.get_text_config().model_type in GATED_FAMILIES:  # Their recurrent states must be fp32.
            inputs["past_key_values"] = new_cache(model)
        manager = handler.generation_state.get_manager(body["model"])
        self.queue, self.streamer = manager.generate_streaming(model, self.renderer.tokenizer, inputs, config, self.id)

    async def tokens(self) -> AsyncIterator[None]:
        """Yield whenever the reply has grown. If the client leaves, the generation ends."""
        try:
            while (piece := await self.queue.get()) is not None:
                if not isinstance(piece, str):
                    raise HTTPException(500, piece.msg)
                if self.queue.empty():
                    if self.met_stop:  # transformers' own search for stop texts fails on many characters.
                        self.streamer.cancel()
                    yield
        finally:
            self.streamer.cancel()

    @property
    def text(self) -> str:
        return str(self.renderer.reply(self.prompt, list(self.streamer.generated_token_ids)).text)

    @property
    def met_stop(self) -> bool:
        return any(stop in self.text for stop in self.stops)

    def parts(self, ended: bool) -> Parts:
        return split_reply(self.text, self.renderer.opens_reasoning(self.prompt), self.tools, self.stops, ended)

    def response(self, kind: str, parts: Parts, ended: bool) -> dict[str, Any]:
        """Return a completion if `kind` is `message`, and a chunk of a stream if it is `delta`."""
        generated, message = self.streamer.generated_token_ids, {"role": "assistant", "content": parts.content}
        calls = [
            {"index": index, "id": f"call_{self.id}_{index}", "type": "function", "function": _function(call)}
            for index, call in enumerate(parts.calls)
        ]
        more = {
            key: value for key, value in {"reasoning_content": parts.reasoning, "tool_calls": calls}.items() if value
        }
        cut = len(generated) >= self.limit and generated[-1] not in self.renderer.stop_ids and not self.met_stop
        reason = None if not ended else "length" if cut else "tool_calls" if calls else "stop"
        counts = {"prompt_tokens": len(self.prompt), "completion_tokens": len(generated)}
        return {
            "id": self.id,
            "object": "chat.completion" + ".chunk" * (kind == "delta"),
            "created": int(time.time()),
            "model": self.name,
            "choices": [{"index": 0, kind: message | more, "finish_reason": reason}],
            "usage": counts | {"total_tokens": sum(counts.values())} if ended else None,
        }

    async def chunks(self) -> AsyncIterator[str]:
        def chunk(now: Parts, ended: bool) -> str:
            new = Parts(now.reasoning[len(sent.reasoning) :], now.content[len(sent.content) :], now.calls)
            return f"data: {json.dumps(self.response('delta', new, ended))}\n\n"

        yield chunk(sent := Parts("", "", []), ended=False)
        try:
            async for _ in self.tokens():
                if (parts := self.parts(ended=False)) != sent:
                    yield chunk(parts, ended=False)
                    sent = parts
            yield chunk(self.parts(ended=True), ended=True)
        except HTTPException as error:
            yield f"data: {json.dumps({'error': {'message': error.detail}})}\n\n"
        yield "data: [DONE]\n\n"


def _function(call: ToolCall) -> dict[str, str]:
    return {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}


class _ChatHandler(ChatCompletionHandler):
    thinking = False

    def generation_config(self, body: dict[str, Any], limit: int) -> Any:
        given = {key: body[key] for key in SAMPLING if body.get(key) is not None}
        for key, (least, most) in SAMPLING.items():
            if not least <= given.get(key, least) <= most:
                raise InputError(f"{key} must be between {least:g} and {most:g}")
        bias = {token: float(value) for token, value in (body.get("logit_bias") or {}).items()} or None
        asked = given | {"max_tokens": limit, "seed": body.get("seed"), "logit_bias": bias}
        config = self._build_generation_config(asked, self.model_manager.model.generation_config)
        config.top_k, config.min_p = max(0, int(given.get("top_k", 0))), given.get("min_p")
        config.repetition_penalty = float(given.get("repetition_penalty", 1))
        return config

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        self._validate_request(
            {key: value for key, value in body.items() if key not in (*self._unused_fields, *SAMPLING)}
        )
        self._resolve_model(body)
        for key in (key for key, neutral in NEUTRAL.items() if body.get(key) not in (None, *neutral)):
            raise HTTPException(400, f"The transformers engine does not support this {key}. vLLM does.")
        try:
            reply = _Reply(self, body, request_id)
        except (InputError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise HTTPException(400, f"The request cannot be used: {error!r:.300}") from None
        if body.get("stream"):
            return StreamingResponse(reply.chunks(), media_type="text/event-stream")
        async for _ in reply.tokens():
            continue
        return JSONResponse(reply.response("message", reply.parts(ended=True), ended=True))


class _EndWithClient:
    """This middleware cancels a request whose client has left, since the next would have to wait for it."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        messages: asyncio.Queue[Any] = asyncio.Queue()
        handling = asyncio.ensure_future(self.app(scope, messages.get, send))

        async def listen() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                messages.put_nowait(message)
            handling.cancel()

        listening = asyncio.ensure_future(listen())
        with suppress(asyncio.CancelledError):
            await handling
        listening.cancel()


def _as_openai_error(request: Any, error: Any) -> JSONResponse:
    return JSONResponse({"error": {"message": error.detail, "type": "invalid_request_error"}}, error.status_code)


def build_app(folder: Path, name: str, thinking: bool, max_length: int | None) -> FastAPI:
    models, state = _OneModel(folder, name, max_length), GenerationState()
    (chat := _ChatHandler(models, state)).thinking = thinking
    app: FastAPI = build_server(models, chat, None, None, None, state)
    app.router.routes[:] = [route for route in app.routes if getattr(route, "path", None) in PATHS]
    app.add_exception_handler(HTTPException, _as_openai_error)
    app.add_middleware(_EndWithClient)
    app.add_middleware(RequireKey)
    return app
