"""A real server on a loopback port, in a thread."""

import json
import socket
import threading
import time
from collections import deque
from functools import cached_property

import httpx
import tiny
from prometheus_client.parser import text_string_to_metric_families

from forerun.host.catalog import Catalog
from forerun.host.entry import ModelEntry
from forerun.options import Options
from forerun.server import listen
from forerun.server.app import HEARTBEAT, create_app
from forerun.server.guard import AccessGuard
from forerun.server.host import Host

HERMES = """\
{% if tools %}<|im_start|>system
Tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call one as <tool_call>
{"name": <name>, "arguments": <object>}
</tool_call><|im_end|>
{% endif %}
{% for message in messages %}
{% if message.role == 'tool' %}<|im_start|>user
<tool_response>
{{ message.content }}
</tool_response><|im_end|>
{% else %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}REASONING{% endif %}
{{ message.content }}{% for call in message.tool_calls or [] %}\
{{ '\\n' if message.content or not loop.first else '' }}\
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
THINKING = HERMES.replace("REASONING", "<think>\n{{ message.reasoning_content }}\n</think>\n\n") + (
    "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
HERMES = HERMES.replace("REASONING", "")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def read_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        " ".join([x.name.removeprefix("forerun_"), *x.labels.values()]): x.value
        for family in families
        for x in family.samples
    }


def host_of(llm, limits=None):
    return Host.around(llm._engine, ModelEntry("tiny", str(llm._engine.name)), limits)


def host_of_many(models, given=(), limits=None, **options):
    """`models` maps each name to a folder, or to the fields of its entry."""
    entries = {
        name: ModelEntry(
            name, **(x | {"source": str(x["source"])} if isinstance(x, dict) else {"source": str(x)})
        )
        for name, x in models.items()
    }
    options = Options(**{"threads": 1, "draft": "lookup", "draft_rows": 4} | options)
    return Host(Catalog.of(list(entries.values())), options, given=[entries[x] for x in given], limits=limits)


class Server:
    """Of one loaded model, or of any `host`."""

    def __init__(
        self,
        llm=None,
        api_key=None,
        allowed_hosts=(),
        cors_origins=(),
        limits=None,
        heartbeat=HEARTBEAT,
        drain=0,
        host=None,
    ):
        self.llm, self.host, self._key = llm, host or host_of(llm, limits), api_key
        self.workload = self.host.workload
        guard = AccessGuard(keys=[api_key] if api_key else [], hosts=allowed_hosts, origins=cors_origins)
        listener = listen.listen("127.0.0.1", 0)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 17)  # so that a stall shows soon
        self.url, self.port = listen.url_of(listener), listener.getsockname()[1]
        self.uvicorn = listen.Server(create_app(self.host, guard, heartbeat), self.host, drain)
        self._thread = threading.Thread(target=self.uvicorn.run, args=([listener],), daemon=True)
        self._thread.start()
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)
        self._script = deque()

    @property
    def service(self):
        return self.host.service()

    @cached_property
    def openai(self):
        import openai

        client = openai.DefaultHttpxClient(trust_env=False)
        key = self._key or "none"
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=client)

    def close(self):
        self.http.close()
        self.uvicorn.should_exit = True
        self._thread.join()

    def say(self, *answers):
        """The next answers, in order. Their samplers draw these texts and then end; all else is real."""
        self._script.extend(tiny.build_tokenizer().encode(answer).ids for answer in answers)
        self.llm._engine.prepare = self._scripted

    def _scripted(self, tokens, params, extras):
        job = type(self.llm._engine).prepare(self.llm._engine, tokens, params, extras)
        for choice in job._choices:
            if self._script:
                _recite(choice, len(tokens), self._script.popleft())
        return job

    def events(self, path, body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        assert reply.headers["content-type"].startswith("text/event-stream")
        assert reply.text.endswith("\n\n")
        events = []
        for block in reply.text.split("\n\n")[:-1]:
            fields = dict(line.split(": ", 1) for line in block.split("\n"))
            if data := fields.get("data"):
                events.append((fields.get("event"), data if data == "[DONE]" else json.loads(data)))
        return events

    def send(self, path, body, length=None):
        """A bare socket with a request on it, for a client that then stalls or leaves."""
        data = json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def wait_idle(self):
        def idle():
            busy = any(x.running or x.waiting for x in self.host.models.statuses())
            return not (self.workload.load or busy)

        wait_for(idle)


def _recite(sequence, start, ids):
    def draw(logits, row):
        done = len(sequence.tokens) - start
        return ids[done] if done < len(ids) else tiny.EOS

    sequence.sampler.draw = draw
