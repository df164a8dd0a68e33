"""What a running server offers: routes, request fields, reply fields and metrics."""

import contextlib
import json
import re

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.checkpoints import CHAT_TEMPLATE, EOS
from tests.launch.jobs import PATIENCE, SERVE, SMALL, Jobs, wait_for

METRIC_NAMES = ("moesaic", "vllm", "sglang")
KEYS = {"no key": "", "the API key": "user", "the admin key": "admin"}
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Call with <tool_call>.{% endif %}"
    + CHAT_TEMPLATE
    + "{% if enable_thinking %}<think>{% endif %}{# </think> #}"
)

LETTERS = {"temperature": 0, "logit_bias": {str(ord("a")): 100}}
ENDS = {"temperature": 0, "logit_bias": {str(EOS): 100}}
MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 1}},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [72, 105]},
}

# Fields that /openapi.json does not list, with a value for each. They are tried on every route.
UNLISTED_FIELDS = {
    **dict.fromkeys(("user", "service_tier", "safety_identifier", "request_id", "rid"), "x"),
    **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention"), "x"),
    **dict.fromkeys(("store", "no_logs", "use_beam_search", "early_stopping", "echo", "background"), False),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_hidden_states", "return_routed_experts"), False),
    **dict.fromkeys(("return_bytes", "return_entropy"), False),
    **dict.fromkeys(("log_metrics", "spaces_between_special_tokens"), True),
    **dict.fromkeys(("separate_reasoning", "stream_reasoning", "include_reasoning"), True),
    **dict.fromkeys(("best_of", "length_penalty", "typical_p"), 1),
    **{"metadata": {}, "prediction": {}, "suffix": "", "modalities": ["text"], "verbosity": "medium", "bad_words": []},
}
SAMPLING_PARAMS = {
    **dict.fromkeys(("top_k", "seed", "sampling_seed", "min_tokens", "min_new_tokens", "n"), 1),
    **dict.fromkeys(("temperature", "top_p", "min_p"), 0.5),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), 0.5),
    **dict.fromkeys(("ignore_eos", "skip_special_tokens", "include_stop_str_in_output", "no_stop_trim"), True),
    **{"logit_bias": {"1": 1}, "stop": ["x"], "stop_token_ids": [1], "regex": "a+", "json_schema": SCHEMA},
}
MESSAGE_FORMS = {
    "system": [{"role": "system", "content": "Hi"}],
    "developer": [{"role": "developer", "content": "Hi"}],
    "text parts": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
    "tool results": [
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ],
}

_OPENAI = LETTERS | {"max_tokens": 2, "return_token_ids": True}
_GENERATE = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1, "return_text_in_logprobs": True}
# Requests that between them bring out every field of a route's replies.
GENERATIONS = (
    ("/v1/completions", _OPENAI | {"echo": True, "logprobs": 1}),
    ("/v1/completions", _OPENAI | {"stop": "a"}),
    ("/v1/completions", ENDS),
    ("/v1/chat/completions", _OPENAI | {"logprobs": True, "top_logprobs": 1}),
    ("/v1/chat/completions", _OPENAI | {"stop": "a"}),
    ("/v1/chat/completions", _OPENAI | {"chat_template_kwargs": {"enable_thinking": True}}),
    ("/v1/chat/completions", {"tools": [TOOL], "tool_choice": TOOL, "max_tokens": 200, "temperature": 0}),
    ("/generate", _GENERATE | {"sampling_params": LETTERS | {"max_new_tokens": 2}}),
    ("/generate", {"sampling_params": LETTERS | {"stop": "a"}}),
    ("/generate", {"text": ["Hi", "Ho"], "sampling_params": ENDS}),
)
OTHER_POSTS = (
    ("/tokenize", {}),
    ("/detokenize", {}),
    ("/tokenize", {"prompt": ["Hi"]}),
    ("/tokenize", {"prompt": None, "messages": MESSAGES}),
    ("/detokenize", {"tokens": [[72]]}),
    ("/v1/completions", {"no_such_field": 1}),
    ("/v1/completions", {"model": "no such model"}),
)
STATUS_ROUTES = (
    *("/v1/models", "/v1/models/tiny", "/v1/loads", "/get_load", "/server_info", "/get_server_info", "/model_info"),
    *("/get_model_info", "/health", "/health_generate", "/ready", "/expert_placement", "/expert_report", "/metrics"),
)
# Clients compare these fields with constants.
ENUMERATED = re.compile(r"(^|\.)(object|role|type|status|finish_reason|code|owned_by)$")


@contextlib.contextmanager
def servers(model, folder):
    """A client for each value of --metrics-names. The first server has two ranks, and the second has keys."""
    (template := folder / "template.jinja").write_text(TEMPLATE)
    common = [*SMALL, "--served-model-name", "tiny", "--eplb-rebalance-num-iterations", 2, "--chat-template", template]
    common += ["--profile-dir", folder / "profiles", "--expert-distribution-dir", folder]
    flags = {
        "moesaic": ["--tp-size", 2, "--ep-size", 2, "--ep-num-redundant-experts", 2],
        "vllm": ["--api-key", "user", "--admin-api-key", "admin"],
        "sglang": [],
    }
    with contextlib.ExitStack() as stack:
        jobs, clients = {}, {}
        for names in METRIC_NAMES:
            (folder / names).mkdir()
            jobs[names] = stack.enter_context(Jobs(folder / names))
            jobs[names].start(*SERVE, model, *common, *flags[names], "--metrics-names", names)
        for names, job in jobs.items():
            job.wait_until_ready()
            client = httpx.Client(base_url=job.url, timeout=PATIENCE, trust_env=False, headers=_bearer("admin"))
            clients[names] = stack.enter_context(client)
            _run_until_reviewed(client)
        yield clients


def _bearer(key):
    return {"Authorization": f"Bearer {key}".strip()}


def _run_until_reviewed(client):
    """The balance of the experts is reported from their first review on."""
    generate(client, 4)
    wait_for(lambda: "eplb_balance" in client.get("/metrics").text, lambda: "/metrics has no eplb_balance")


def generate(client, tokens):
    body = {"prompt": "The quick brown fox", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    client.post("/v1/completions", json=body).raise_for_status()


def route_facts(clients):
    """Who may call each route, by each method. The body is not JSON, so that few calls do anything."""
    client, facts = clients["vllm"], set()
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        for method in map(str.upper, methods):
            for who, key in KEYS.items():
                reply = client.request(method, path.replace("{model}", "tiny"), content="?", headers=_bearer(key))
                if reply.status_code not in (404, 405):
                    verdict = "refuses" if reply.status_code in (401, 403) else "admits"
                    facts.add((f"{verdict} {who}", f"{method} {path}"))
    return facts


def _schema_lines(schema, schemas, path):
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    for option in schema.get("anyOf", ()):
        yield from _schema_lines(option, schemas, path)
    types = schema.get("type", [])
    for name in [types] if isinstance(types, str) else types:
        if name != "null" and path:
            yield f"{path}: {name}"
    yield from (f"{path}: {json.dumps(value)}" for value in schema.get("enum", ()) if value is not None)
    if schema.get("default") is not None:
        yield f"{path} defaults to {json.dumps(schema['default'])}"
    for name, inner in schema.get("properties", {}).items():
        yield from _schema_lines(inner, schemas, f"{path}.{name}".lstrip("."))
    if "items" in schema:
        yield from _schema_lines(schema["items"], schemas, f"{path}[]")


def request_facts(clients):
    client, facts = clients["sglang"], set()
    document = client.get("/openapi.json").json()

    def attempt(path, fields, line):
        if client.post(path, json=BODIES.get(path, {}) | fields).status_code == 200:
            facts.add((path, line))

    for path, methods in document["paths"].items():
        if body := methods.get("post", {}).get("requestBody"):
            schema = body["content"]["application/json"]["schema"]
            facts |= {(path, line) for line in _schema_lines(schema, document["components"]["schemas"], "")}
    for path, body in BODIES.items():
        pinned = (client.post(path, json=body, headers={"X-Data-Parallel-Rank": rank}) for rank in "01")
        if [reply.status_code for reply in pinned] == [200, 400]:  # this server has one DP group
            facts.add((path, "reads the header X-Data-Parallel-Rank"))
        for name, value in UNLISTED_FIELDS.items():
            attempt(path, {name: value}, f"accepts {name} = {json.dumps(value)}")
    for name, value in SAMPLING_PARAMS.items():
        attempt("/generate", {"sampling_params": {"max_new_tokens": 1, name: value}}, f"accepts sampling_params.{name}")
    for name, messages in MESSAGE_FORMS.items():
        attempt("/v1/chat/completions", {"messages": MESSAGES + messages}, f"accepts messages with {name}")
    for name, value in {"num_steps": 1, "eager": True, "with_stack": True, "record_shapes": True}.items():
        attempt("/start_profile", {name: value}, f"accepts {name}")
        client.post("/stop_profile")
    client.post("/start_expert_distribution_record")
    for name in ("pt", "json"):
        generate(client, 1)
        attempt("/dump_expert_distribution_record", {"format": name}, f"accepts format = {name}")
    return facts


def _value_lines(value, path):
    if value is None:
        yield path
    elif isinstance(value, dict):
        for name, inner in value.items():
            by_token = path.endswith("logprobs.top_logprobs[]")
            yield from _value_lines(inner, f"{path}.{'*' if by_token else name}".lstrip("."))
    elif isinstance(value, list):
        for inner in value:
            yield from _value_lines(inner, f"{path}[]")
    elif isinstance(value, str):
        yield f"{path}: {json.dumps(value) if ENUMERATED.search(path) else 'string'}"
    else:
        yield f"{path}: {'boolean' if isinstance(value, bool) else 'number'}"


def _reply_lines(reply):
    media_type = reply.headers["content-type"].partition(";")[0]
    yield f"is {media_type}"
    if media_type == "application/json":
        yield from _value_lines(reply.json(), "")
    elif media_type == "text/event-stream":
        *events, last = re.findall(r"^data: (.*)", reply.text, re.MULTILINE)
        yield f"ends with {last[:6]}"
        for event in events:
            yield from _value_lines(json.loads(event), "")


def reply_facts(clients):
    """A field that was null is listed without a type."""
    client, facts = clients["moesaic"], set()

    def note(reply, form=""):
        place = f"{reply.url.path}{form}" + ("" if reply.status_code == 200 else f" {reply.status_code}")
        facts.update((place, line) for line in _reply_lines(reply))

    note(client.post("/stop_profile"))
    note(clients["vllm"].get("/v1/models", headers=_bearer("wrong")))
    note(client.post("/start_expert_distribution_record"))
    note(client.post("/start_profile", json={"num_steps": 1}))
    generate(client, 1)
    for path in ("/stop_profile", "/stop_expert_distribution_record", "/dump_expert_distribution_record"):
        note(client.post(path))
    for path, fields in GENERATIONS:
        usage = {} if path == "/generate" else {"stream_options": {"include_usage": True}}
        note(client.post(path, json=BODIES[path] | fields))
        note(client.post(path, json=BODIES[path] | fields | usage | {"stream": True}), " streamed")
    for path, fields in OTHER_POSTS:
        note(client.post(path, json=BODIES[path] | fields))
    for path in (*STATUS_ROUTES, "/flush_cache"):
        note(client.get(path))
    return facts


def with_untyped(facts):
    """A field that was null in a release may have any type now."""
    return facts | {(place, line.partition(": ")[0]) for place, line in facts}


def metric_facts(clients):
    facts = set()
    for names, client in clients.items():
        for family in text_string_to_metric_families(client.get("/metrics").text):
            for sample in family.samples:
                facts.add((names, f"{sample.name}: {family.type}"))
                for label, value in sample.labels.items():
                    shown = f"{label}={value}" if label == "finished_reason" else label
                    facts.add((names, f"{sample.name} has the label {shown}"))
    return facts
