"""The three model APIs, as far as a script needs them.

Each has the same three functions. `texts` gives what the user's side said in a request, oldest
first. `results` gives each tool result by its call's id. `stream` gives the events of a reply,
which is a text or a dict of calls by id.
"""

import json
from itertools import count

REPLY_NUMBERS = count(1)


def parts(content):
    """Content as a list of parts, since a lone text may come as a bare string."""
    return [{"text": content}] if isinstance(content, str) else content


def text_of(content):
    return "\n".join(part["text"] for part in parts(content) if "text" in part)


class Anthropic:
    @staticmethod
    def texts(request):
        return [text_of(m["content"]) for m in request["messages"] if m["role"] == "user"]

    @staticmethod
    def results(request):
        return {
            part["tool_use_id"]: text_of(part.get("content", ""))
            for message in request["messages"]
            for part in parts(message["content"])
            if "tool_use_id" in part
        }

    @staticmethod
    def stream(reply):
        if isinstance(reply, str):
            blocks = [({"type": "text", "text": ""}, {"type": "text_delta", "text": reply})]
        else:
            blocks = [
                (
                    {"type": "tool_use", "id": call_id, "name": call.name, "input": {}},
                    {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)},
                )
                for call_id, call in reply.items()
            ]
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {
            "id": f"msg_{next(REPLY_NUMBERS)}",
            "type": "message",
            "role": "assistant",
            "model": "scripted",
            "content": [],
            "usage": usage,
        }
        yield {"type": "message_start", "message": message}
        for index, (block, delta) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        reason = "end_turn" if isinstance(reply, str) else "tool_use"
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
        yield {"type": "message_stop"}


class Google:
    @staticmethod
    def texts(request):
        return [text_of(turn["parts"]) for turn in request["contents"] if turn["role"] == "user"]

    @staticmethod
    def results(request):
        responses = [
            part["functionResponse"]
            for turn in request["contents"]
            for part in turn["parts"]
            if "functionResponse" in part
        ]
        return {each["id"]: "\n".join(map(str, each["response"].values())) for each in responses}

    @staticmethod
    def stream(reply):
        if isinstance(reply, str):
            said = [{"text": reply}]
        else:
            said = [
                {"functionCall": {"id": call_id, "name": call.name, "args": call.arguments}}
                for call_id, call in reply.items()
            ]
        yield {
            "candidates": [{"content": {"role": "model", "parts": said}, "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": 1, "totalTokenCount": 2},
        }


class OpenAI:
    @staticmethod
    def texts(request):
        return [text_of(item["content"]) for item in request["input"] if item.get("role") == "user"]

    @staticmethod
    def results(request):
        return {
            item["call_id"]: text_of(item["output"])
            for item in request["input"]
            if "output" in item
        }

    @staticmethod
    def stream(reply):
        if isinstance(reply, str):
            content = [{"type": "output_text", "text": reply}]
            items = [{"type": "message", "role": "assistant", "content": content}]
        else:
            items = [OpenAI.item(call_id, call) for call_id, call in reply.items()]
        response = {"id": f"resp_{next(REPLY_NUMBERS)}"}
        yield {"type": "response.created", "response": response}
        for item in items:
            yield {"type": "response.output_item.done", "item": item}
        yield {"type": "response.completed", "response": response}

    @staticmethod
    def item(call_id, call):
        item = {"call_id": call_id, "name": call.name, "namespace": call.namespace}
        if isinstance(call.arguments, str):
            return item | {"type": "custom_tool_call", "input": call.arguments}
        return item | {"type": "function_call", "arguments": json.dumps(call.arguments)}
