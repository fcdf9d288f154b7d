"""Model providers on loopback that serve, fail, stall, rate-limit and break off.

A `Provider` speaks the chat APIs of OpenAI, Anthropic, Gemini, Ollama and Bedrock, streamed or not. Any
other path gets the reply's tokens as plain text, one chunk each.

    with Provider(Reply(status=503), Reply(tokens=["Hel", "lo"])) as provider:
        client = openai.OpenAI(base_url=provider.url + "/v1", api_key="test")
"""

import contextlib
import json
import socket
import struct
import threading
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    tokens: Sequence[str] = ("Hello", " world")
    tool_calls: Sequence[tuple[str, dict]] = ()  # names and arguments; chat completions only
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: object = None  # the whole body in place of the usual one, as bytes or as a JSON value
    error: dict | str | None = None  # the body's error object; with status 200, an event in the stream
    fault: str | None = None  # "drop" cuts the connection, and "stall" goes silent until the provider closes
    after: int | None = None  # tokens sent before the fault or error event; None is before the headers


class Provider:
    """Gives its `replies` in order and repeats the last. A reply may be a function of the request's JSON."""

    def __init__(self, *replies):
        self.replies = list(replies) or [Reply()]
        self.requests = []
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def take(self, request):
        with self._lock:
            self.requests.append(request)
            reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        return reply(request) if callable(reply) else reply

    def close(self):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@contextlib.contextmanager
def refusing_url():
    """A URL that refuses connections. Its port stays bound, so that nobody else can take it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        reply = self.server.provider.take(request)
        self.close_connection = True
        with contextlib.suppress(ConnectionError):
            self._answer(request, reply)

    do_GET = do_POST

    def log_message(self, *_):
        pass

    def _answer(self, request, reply):
        operation = self.path.partition("?")[0].replace(":", "/").rpartition("/")[2]
        dialect = _DIALECTS.get(operation, _Plain)
        speaker = dialect(request, reply)
        if reply.fault and reply.after is None:
            self._fault(reply)
        elif reply.body is not None:
            self._json(reply, reply.body)
        elif reply.status != 200:
            error = reply.error or {"type": "error", "message": f"status {reply.status}"}
            self._json(reply, {"type": "error", "error": error})
        elif request.get("stream") or "stream" in operation or dialect is _Plain:
            self._stream(reply, speaker)
        elif reply.fault:
            self._head(reply, {"Content-Type": "application/json", "Content-Length": 1000})
            self._fault(reply)
        else:
            self._json(reply, speaker.whole())

    def _head(self, reply, headers):
        self.send_response(reply.status)
        for name, value in {"Connection": "close", **headers, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _json(self, reply, value):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self._head(reply, {"Content-Type": "application/json", "Content-Length": len(body)})
        self.wfile.write(body)

    def _stream(self, reply, speaker):
        self._head(reply, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        self._chunks([*speaker.opening(), *map(speaker.token, reply.tokens[: reply.after])])
        if reply.fault:
            self._fault(reply)
        else:
            self._chunks([speaker.error()] if reply.error else speaker.ending())
            self.wfile.write(b"0\r\n\r\n")

    def _chunks(self, texts):
        for text in filter(None, texts):
            chunk = text if isinstance(text, bytes) else text.encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def _fault(self, reply):
        if reply.fault == "stall":
            self.server.provider.closed.wait()


class _Plain:
    def __init__(self, request, reply):
        self.model, self.reply = request.get("model", "test"), reply

    def opening(self):
        return []

    def token(self, text):
        return text

    def error(self):
        return f"data: {json.dumps({'error': self.reply.error})}\n\n"

    def ending(self):
        return []


class _OpenAI(_Plain):
    def whole(self):
        message = {"role": "assistant", "content": "".join(self.reply.tokens) or None}
        message |= {"tool_calls": self._calls()} if self.reply.tool_calls else {}
        return self._envelope("chat.completion", message=message, finish_reason=self._finish())

    def opening(self):
        return [self._delta({"role": "assistant", "content": ""})]

    def token(self, text):
        return self._delta({"content": text})

    def ending(self):
        for index, call in enumerate(self._calls()):
            function = call["function"]
            yield self._delta(
                {"tool_calls": [{**call, "index": index, "function": {**function, "arguments": ""}}]}
            )
            for start in range(0, len(function["arguments"]), 5):
                piece = {"arguments": function["arguments"][start : start + 5]}
                yield self._delta({"tool_calls": [{"index": index, "function": piece}]})
        yield self._delta({}, self._finish())
        yield "data: [DONE]\n\n"

    def _calls(self):
        return [
            {
                "id": f"call_{index}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(given)},
            }
            for index, (name, given) in enumerate(self.reply.tool_calls)
        ]

    def _finish(self):
        return "tool_calls" if self.reply.tool_calls else "stop"

    def _delta(self, delta, finish=None):
        chunk = self._envelope("chat.completion.chunk", delta=delta, finish_reason=finish)
        return f"data: {json.dumps(chunk)}\n\n"

    def _envelope(self, kind, **choice):
        return {
            "id": "chat",
            "object": kind,
            "created": 0,
            "model": self.model,
            "choices": [{"index": 0, **choice}],
        }


class _Anthropic(_Plain):
    def whole(self):
        content = [{"type": "text", "text": "".join(self.reply.tokens)}]
        usage = {"input_tokens": 1, "output_tokens": len(self.reply.tokens)}
        message = {"id": "message", "type": "message", "role": "assistant", "model": self.model}
        return {**message, "content": content, "stop_reason": "end_turn", "usage": usage}

    def opening(self):
        yield self._event("message_start", message={**self.whole(), "content": [], "stop_reason": None})
        yield self._event("content_block_start", index=0, content_block={"type": "text", "text": ""})

    def token(self, text):
        return self._event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def error(self):
        return self._event("error", error=self.reply.error)

    def ending(self):
        yield self._event("content_block_stop", index=0)
        yield self._event("message_delta", delta={"stop_reason": "end_turn"}, usage=self.whole()["usage"])
        yield self._event("message_stop")

    def _event(self, kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


class _Gemini(_Plain):
    def whole(self):
        return self._answer("".join(self.reply.tokens))

    def token(self, text):
        return f"data: {json.dumps(self._answer(text))}\n\n"

    def _answer(self, text):
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}]}


class _Ollama(_Plain):
    def whole(self):
        return self._answer("".join(self.reply.tokens))

    def token(self, text):
        return json.dumps(self._answer(text)) + "\n"

    def error(self):
        return json.dumps({"error": self.reply.error}) + "\n"

    def _answer(self, text):
        return {"model": self.model, "message": {"role": "assistant", "content": text}}


class _Bedrock(_Plain):
    def whole(self):
        return {
            "output": {"message": {"role": "assistant", "content": [{"text": "".join(self.reply.tokens)}]}}
        }

    def token(self, text):
        return self._event("event", "contentBlockDelta", {"delta": {"text": text}, "contentBlockIndex": 0})

    def error(self):
        return self._event("exception", self.reply.error["type"], {"message": self.reply.error["message"]})

    def _event(self, kind, name, payload):
        """AWS's framing: two lengths, a checksum, the headers, the payload and another checksum."""
        headers = b"".join(
            struct.pack(f">B{len(key)}sBH", len(key), key.encode(), 7, len(value)) + value.encode()
            for key, value in {":message-type": kind, f":{kind}-type": name}.items()
        )
        content = headers + json.dumps(payload).encode()
        lengths = struct.pack(">II", len(content) + 16, len(headers))
        message = lengths + zlib.crc32(lengths).to_bytes(4) + content
        return message + zlib.crc32(message).to_bytes(4)


_DIALECTS = {
    "completions": _OpenAI,
    "messages": _Anthropic,
    "generateContent": _Gemini,
    "streamGenerateContent": _Gemini,
    "chat": _Ollama,
    "converse": _Bedrock,
    "converse-stream": _Bedrock,
}
