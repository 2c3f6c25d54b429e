"""Ways to call a test's server in Ollama's protocol."""

import json

import ollama

HI = [{"role": "user", "content": "Hi"}]
SEEDED = {"seed": 1, "num_predict": 20}


def client(server, **headers):
    return ollama.Client(server.url, headers=headers, timeout=120, trust_env=False, verify=False)


def post(server, route, **body):
    return server.http.post(f"/api/{route}", json={"model": "tiny", "stream": False} | body)


def lines(server, route, **body):
    """Of a reply that streams because nothing says otherwise."""
    reply = server.http.post(f"/api/{route}", json={"model": "tiny"} | body)
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert reply.text.endswith("\n")
    return [json.loads(line) for line in reply.text.splitlines()]


def prompt(server, route="chat", **body):
    reply = post(server, route, **body, _debug_render_only=True)
    assert reply.status_code == 200, reply.text
    return reply.json()["_debug_info"]["rendered_template"]


def refusal(server, route, status=400, **body):
    reply = post(server, route, **body)
    assert (reply.status_code, list(reply.json())) == (status, ["error"]), reply.text
    return reply.json()["error"]


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


ANSWER = "<|im_start|>assistant\n"
