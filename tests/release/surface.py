"""What clients can see of a deployment, as sets of lines, so that a later version may only add to each."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.client import Client, generate_body

JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
# The keys of these objects are data: workers' URLs, and tokens.
MAPS = (".workers", ".logprobs.top_logprobs[]")
# The values of these labels depend on the deployment, or are bucket bounds.
OPEN_LABELS = ("role", "worker", "depth", "le")

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0, "ignore_eos": True}
COMPLETION = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
TOOL = {
    "name": "paint",
    "parameters": {
        "type": "object",
        "properties": {"colour": {"enum": ["red"]}},
        "required": ["colour"],
        "additionalProperties": False,
    },
}
EXTRAS = {"return_step_lengths": True, "stream_options": {"include_usage": True}}
GENERATING = {
    "/v1/chat/completions": [
        CHAT | EXTRAS | {"logprobs": True, "top_logprobs": 2},
        CHAT | {"chat_template_kwargs": {"think": True}},
        CHAT
        | {"max_tokens": 200, "ignore_eos": False}
        | {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required", "parallel_tool_calls": False},
    ],
    "/v1/completions": [COMPLETION | EXTRAS | {"logprobs": 2, "echo": True, "n": 2}],
    "/generate": [
        generate_body("Hello", 8)
        | {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
        | {"return_text_in_logprobs": True, "return_step_lengths": True},
        generate_body(["Hello", "Goodbye"], 1),
        generate_body("Hello", 8, regex="ab", ignore_eos=False),
    ],
}
PROBES = ["/", "/health", "/ready", "/health_generate", "/flush_cache", "/admin/requests"]
DESCRIPTIONS = [["/v1/models"], ["/model_info", "/get_model_info"], ["/server_info", "/get_server_info"]]


def observe(servers):
    """Uses every route. A heading that covers several servers gets the lines that all of them gave."""
    balancer = servers["balancer"]
    workers = [servers[name] for name in ("colocated", "prefill", "decode")]
    seen = {
        "responses": _response_fields(balancer) & _response_fields(servers["colocated"]),
        "request fields": _request_fields(balancer.ok("/openapi.json")),
        "balancer descriptions": _description_fields(balancer),
        "worker descriptions": set.intersection(*map(_description_fields, workers)),
        "statuses": _statuses(balancer, servers["decode"]),
    }
    for name, server in servers.items():
        seen[f"{name} routes"] = _routes(server.ok("/openapi.json"))
        seen[f"{name} metrics"] = _metrics(server.ok("/metrics"))
        for route in PROBES:  # after the metrics, since /health_generate makes even a prefill worker decode
            server.ok(route)
    return seen


def _fields(value, path):
    """A line for each leaf of a JSON value, with its type. Nulls are left out, as a stream's come and go."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, f"{path}.{'*' if path.endswith(MAPS) else key}")
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    elif isinstance(value, str) and path.endswith((".object", ".type", ".role", ".finish_reason", ".param")):
        yield f"{path} = {value}"
    elif value is not None:
        yield f"{path}: {JSON_TYPES[type(value)]}"


def _response_fields(server):
    lines = _live_request_fields(server)
    for route, bodies in GENERATING.items():
        for body in bodies:
            lines.update(_fields(server.ok(route, body), f"{route} "))
            for event in server.stream(route, body):
                lines.update(_fields(event, f"{route} stream "))
    return lines


def _live_request_fields(server):
    events = server.stream("/generate", generate_body("Hello", 8000) | {"rid": "long"})
    next(events)
    live = server.ok("/admin/requests")
    server.ok("/abort_request", {"rid": "long"})
    *_, last = events
    return {*_fields(live, "/admin/requests "), *_fields(last, "/generate stream ")}


def _description_fields(server):
    lines = set()
    for aliases in DESCRIPTIONS:
        each = [set(_fields(server.ok(route), f"{aliases[0]} ")) for route in aliases]
        lines.update(set.intersection(*each))
    return lines


def _routes(schema):
    return {f"{method.upper()} {path}" for path, methods in schema["paths"].items() for method in methods}


def _request_fields(schema):
    """Servers let unknown fields pass, so only the schema shows that one has been dropped."""

    def walk(node, path):
        for name, field in node.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from walk(field, f"{path}.{name}")
        for option in [*node.get("anyOf", []), *node.get("oneOf", [])]:
            yield from walk(option, path)
        if "items" in node:
            yield from walk(node["items"], path)

    lines = set()
    for route, methods in schema["paths"].items():
        if body := methods.get("post", {}).get("requestBody"):
            lines.update(walk(body["content"]["application/json"]["schema"], f"{route} "))
    return lines


def _metrics(text):
    lines = set()
    for metric in text_string_to_metric_families(text):
        for sample in metric.samples:
            lines.add(f"{metric.type} {sample.name}{{{','.join(sorted(sample.labels))}}}")
            for label, value in sample.labels.items():
                if label not in OPEN_LABELS:
                    lines.add(f"{metric.name} has {label}={value}")
    return {line for line in lines if "_created" not in line}


def _statuses(balancer, decode):
    calls = {
        "a bad field": (balancer, "/v1/completions", COMPLETION | {"temperature": -1}),
        "no key": (Client(balancer.url), "/admin/requests", None),
        "no such route": (balancer, "/nowhere", None),
        "a flush": (balancer, "/flush_cache", {}),
        "a change": (balancer, "/admin/configure", {"url": decode.url, "speculation": True, "cordon": False}),
        "a worker that is a member": (balancer, "/admin/add_worker", {"url": decode.url}),
        "a worker that is not": (balancer, "/admin/remove_worker", {"url": "http://127.0.0.1:1"}),
    }
    lines = set()
    for name, (client, route, body) in calls.items():
        status, response = client.call(route, body)
        lines.add(f"{name} gives {status}")
        if status != 200:
            lines.update(_fields(response, f"{name} gives "))
    return lines
