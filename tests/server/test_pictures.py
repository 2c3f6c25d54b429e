"""Pictures through every protocol's own client. Each must give the bits that the Python API gives."""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import numpy as np
import ollama
import openai
import pytest
from PIL import Image
from server.rig import Server, wait_for
from vision import drawn, seeing_folder

from forerun import LLM, ForerunError, SamplingParams
from forerun.chat import tool_call
from forerun.load import picture_fetch
from forerun.server.limits import ServerLimits

CHAT = "/v1/chat/completions"
PARAMS = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
GREEDY = {"temperature": 0, "num_predict": 8}


def png(image, **settings):
    image.save(file := io.BytesIO(), "PNG", **settings)
    return file.getvalue()


ONE, TWO = png(drawn(1)), png(drawn(2))


def text(data):
    return base64.b64encode(data).decode()


def url(data):
    return f"data:image/jpeg;base64,{text(data)}"  # the wrong type


def user(*parts):
    return {"role": "user", "content": list(parts)}


def linked(*urls):
    return [
        user(*({"type": "image_url", "image_url": {"url": x}} for x in urls), {"type": "text", "text": "So?"})
    ]


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text(data)}}


class MockHost(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, rest = self.path[1:].partition("/")
        self.send_response({"to": 302, "loop": 307, "gone": 404}.get(kind, 200))
        self.send_header("Location", rest if kind == "to" else self.path)
        if kind == "huge":
            self.send_header("Content-Length", str(1 << 40))
        self.end_headers()
        try:
            while kind == "drip" and not self.server.over.wait(0.02):
                self.wfile.write(b"x")
            while kind == "endless":
                self.wfile.write(bytes(1 << 20))
            self.wfile.write(b"<html>" if kind == "page" else ONE)
        except OSError:
            pass

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hosts():
    """One that the operator lists, and one that is not listed."""
    mocks = [ThreadingHTTPServer(("127.0.0.1", 0), MockHost) for _ in range(2)]
    for mock in mocks:
        mock.asked, mock.over, mock.place = [], threading.Event(), f"127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=(0.02,), daemon=True).start()
    yield mocks
    for mock in mocks:
        mock.over.set()
        mock.shutdown()
        mock.server_close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_folder(tmp_path_factory.mktemp("seeing"), max_position_embeddings=512)


@pytest.fixture(scope="module")
def seeing(folder, hosts):
    limits = ServerLimits(picture_hosts=(hosts[0].place, "127.0.0.1"), large_bodies=1)
    running = Server(LLM(folder, threads=1, draft="lookup", draft_rows=4), limits=limits)
    yield running
    running.close()
    running.llm.close()


@pytest.fixture
def prompts(seeing, monkeypatch):
    """What reaches the engine: the ids, with each picture's key in place of its rows."""
    engine, seen = seeing.llm._engine, []
    request = engine._request

    def noting(prompt, *rest):
        seen.append(prompt.keys())
        return request(prompt, *rest)

    monkeypatch.setattr(engine, "_request", noting)
    return seen


def with_result(*parts):
    asking = {"role": "assistant", "tool_calls": [tool_call("a", "look", {})]}
    return [user("Hi"), asking, {"role": "tool", "tool_call_id": "a", "content": list(parts)}]


def refusal(server, messages, status=400):
    reply = server.http.post(CHAT, json={"messages": messages, "max_tokens": 1})
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def test_openais_chat(seeing, prompts):
    wanted, other = seeing.llm.chat_many([[user(ONE, TWO, "So?")], [user(TWO, ONE, "So?")]], PARAMS)
    ask = {"model": "tiny", "messages": linked(url(ONE), text(TWO)), "temperature": 0, "max_tokens": 8}
    reply = seeing.openai.chat.completions.create(**ask, logprobs=True)
    got = [x.logprob for x in reply.choices[0].logprobs.content]
    assert got == [x.logprob for x in wanted.logprobs] != [x.logprob for x in other.logprobs]
    assert reply.usage.prompt_tokens == wanted.stats.prompt_tokens
    chunks = seeing.openai.chat.completions.create(**ask, stream=True)
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == wanted.text
    assert prompts[0] == prompts[2] == prompts[3] != prompts[1]


def test_openais_responses(seeing, prompts):
    wanted = seeing.llm.chat([*with_result("A", ONE), user(TWO, "So?")], PARAMS, thinking="auto")
    one, two = ({"type": "input_image", "image_url": url(x), "detail": "auto"} for x in (ONE, TWO))
    items = [
        {"role": "user", "content": "Hi"},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "a",
            "output": [{"type": "input_text", "text": "A"}, one],
        },
        user(two, {"type": "input_text", "text": "So?"}),
    ]
    reply = seeing.openai.responses.create(model="tiny", input=items, temperature=0, max_output_tokens=8)
    assert (reply.output_text, prompts[1]) == (wanted.text, prompts[0])
    assert seeing.openai.responses.input_tokens.count(model="tiny", input=items).input_tokens == len(
        prompts[0]
    )


def test_anthropics_messages(seeing, prompts):
    wanted = seeing.llm.chat([*with_result("A", ONE), user(TWO, "So\n\nthen?")], PARAMS, thinking=False)
    words = [{"type": "text", "text": x} for x in ("A", "So", "then?")]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [words[0], block(ONE)]}
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": [call]}]
    ask = {"model": "tiny", "messages": [*messages, user(block(TWO), result, *words[1:])]}
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=seeing.url, api_key="none", max_retries=0, http_client=http) as client:
        reply = client.messages.create(**ask, max_tokens=8, extra_body={"temperature": 0})
        assert (reply.content[0].text, prompts[1]) == (wanted.text, prompts[0])
        assert client.messages.count_tokens(**ask).input_tokens == len(prompts[0])
        assert client.models.list().data[0].capabilities.image_input.supported
        with pytest.raises(anthropic.BadRequestError, match="picture 2 is damaged"):
            client.messages.create(model="tiny", max_tokens=1, messages=[user(block(ONE), block(TWO[:99]))])


def test_ollamas_chat_and_generate(seeing, prompts, tmp_path):
    wanted = seeing.llm.chat([user(ONE, TWO, "So?")], PARAMS)
    (path := tmp_path / "two.png").write_bytes(TWO)
    client, ask = ollama.Client(seeing.url, trust_env=False), {"model": "tiny", "options": GREEDY}
    chat = client.chat(messages=[{"role": "user", "content": "So?", "images": [ONE, path]}], **ask)
    generated = client.generate(prompt="So?", images=[ONE, path], **ask)
    assert chat.message.content == generated.response == wanted.text
    assert prompts[0] == prompts[1] == prompts[2]
    assert generated.context is None
    assert "vision" in client.show("tiny").capabilities
    for more in ({"raw": True}, {"context": [5]}):
        with pytest.raises(ollama.ResponseError, match="leaves no place for images"):
            client.generate(prompt="So?", images=[ONE], **ask, **more)


def test_ollama_drops_old_pictures_and_fetches_each_once(seeing, prompts, hosts):
    listed, answer = hosts[0], {"role": "assistant", "content": "Yes"}
    listed.asked.clear()
    turns = [{"role": "user", "content": "So?", "images": [f"http://{listed.place}/{n}"]} for n in range(9)]
    body = {"model": "tiny", "stream": False, "options": GREEDY | {"num_ctx": 200}}
    reply = seeing.http.post("/api/chat", json=body | {"messages": [y for x in turns for y in (answer, x)]})
    assert reply.json()["dropped_messages"] > 0
    assert len(prompts[0]) == reply.json()["prompt_eval_count"] <= 200
    assert listed.asked == [f"/{n}" for n in range(9)]


def test_the_routes_say_whether_a_model_sees(seeing, server, serve_many, folder, tiny_folder):
    assert [x.http.get("/props").json()["modalities"]["vision"] for x in (seeing, server)] == [True, False]
    for listing in ([seeing, server], [serve_many({"a": folder, "b": tiny_folder})]):
        models = [model for x in listing for model in x.http.get("/v1/models").json()["data"]]
        assert [x["architecture"]["input_modalities"] for x in models] == [["text", "image"], ["text"]]
    assert "<image>So?" in seeing.http.post("/apply-template", json={"messages": linked(url(ONE))}).text


def test_a_model_that_reads_none_says_why_and_fetches_nothing(serve, hosts, tiny_folder):
    hosts[0].asked.clear()
    blind = serve(limits=ServerLimits(picture_hosts=(hosts[0].place,)))
    cause = refusal(blind, linked(f"http://{hosts[0].place}/a"))
    assert cause.startswith("tiny reads no pictures: it is a model of text alone")
    assert not hosts[0].asked


def test_no_local_path_is_read(seeing, tmp_path):
    (path := tmp_path / "one.png").write_bytes(ONE)
    parts = [
        {"type": "image", key: x} for key in ("image", "path", "url") for x in (str(path), path.as_uri())
    ]
    for part in parts:
        assert "picture 1 is not base64, and no path is read" in refusal(seeing, [user(part)])


def test_damage_that_only_decoding_finds_is_a_400_before_a_stream_begins(seeing):
    drawn(1, 200, 200).save(file := io.BytesIO(), "GIF")
    with pytest.raises(openai.BadRequestError, match="picture 2 is damaged"):
        seeing.openai.chat.completions.create(
            model="tiny", messages=linked(url(ONE), url(file.getvalue()[:-200])), stream=True
        )


def test_pictures_past_the_context_or_the_pixels_of_a_request_are_refused_undecoded(seeing, monkeypatch):
    large = url(png(Image.new("1", (8000, 8000)), compress_level=1))
    monkeypatch.setattr("forerun.load.picture._clean", lambda *_: pytest.fail("it was decoded"))
    assert "with picture 16, the pictures pass the limit" in refusal(seeing, linked(*[large] * 16))
    assert "context" in refusal(seeing, [*linked(*[large] * 15), user("Why? " * 60)])


def test_a_url_is_fetched_only_from_a_listed_host(seeing, serve, prompts, hosts):
    listed, unlisted = (f"http://{x.place}" for x in hosts)
    for address in (url(ONE), f"{listed}/a b.png?x=é", f"{listed}/to/{listed}/a"):
        assert seeing.http.post(CHAT, json={"messages": linked(address), "max_tokens": 1}).status_code == 200
    assert prompts[0] == prompts[1] == prompts[2]
    refused = {
        f"{unlisted}/a": f"is at {hosts[1].place}, which --picture-host does not list",
        f"{listed}/to/{unlisted}/a": f"redirects to {hosts[1].place}, which --picture-host does not list",
        f"{listed}@{hosts[1].place}/a": "is at a URL that is not of the form",
        f"{listed}/to/ftp://{hosts[1].place}/a": "redirects to a URL that is not of the form",
        f"{listed}/loop": "redirects more than 5 times",
        f"{listed}/gone": "could not be fetched: its host answered 404",
        f"{listed}/page": "is in the HTML format",
        f"{listed}/huge": "is over the limit of 32 MiB",
        f"{listed}/endless": "is over the limit of 32 MiB",
        f"https://{hosts[0].place}/a": "could not be fetched: [SSL",
    }
    for address, cause in refused.items():
        assert refusal(seeing, linked(url(TWO), address)).startswith(f"picture 2 {cause}")
    assert "does not list" in refusal(serve(seeing.llm), linked(f"{unlisted}/a"))
    assert not hosts[1].asked


def test_a_requests_downloads_share_limits_of_time_and_bytes(seeing, hosts, monkeypatch):
    listed = f"http://{hosts[0].place}"
    monkeypatch.setattr(picture_fetch, "MOST_FETCHED", len(ONE) * 2)
    assert "with picture 3, the downloads pass" in refusal(seeing, linked(*(f"{listed}/{x}" for x in "abc")))
    monkeypatch.setattr(picture_fetch, "SECONDS", 0.2)
    assert "picture 1 did not arrive within 0.2 seconds" in refusal(seeing, linked(f"{listed}/drip"), 503)


def test_the_flag_takes_only_names():
    assert picture_fetch.listed_hosts(["A.example, b:90", "[::1]:80"]) == ("a.example", "b:90", "[::1]:80")
    for host in ("*", "", "http://a.example", "a.example/pictures"):
        with pytest.raises(ForerunError, match="--picture-host takes a name"):
            picture_fetch.listed_hosts([host])


def test_only_pictures_take_a_body_over_the_limit_and_only_a_few_at_once(seeing):
    noise = np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), np.uint8)
    ask = {"messages": linked(url(png(Image.fromarray(noise), compress_level=0))), "max_tokens": 1}
    data = json.dumps(ask).replace("/", "\\/").encode()  # as PHP writes it
    assert len(data) > ServerLimits.body
    assert seeing.http.post(CHAT, content=data).status_code == 200
    assert seeing.http.post("/v1/completions", content=data).status_code == 413
    assert "not counting pictures" in refusal(seeing, [user("x" * len(data))], 413)
    with seeing.send(CHAT, {}, length=73 << 20) as unsent:
        assert unsent.recv(12) == b"HTTP/1.1 413"
    with seeing.send(CHAT, ask, length=len(data) * 2):
        wait_for(lambda: seeing.workload._large_bodies)
        assert seeing.http.post(CHAT, content=data).status_code == 429
        assert seeing.http.post(CHAT, json={"messages": linked(url(ONE)), "max_tokens": 1}).status_code == 200
    wait_for(lambda: not seeing.workload._large_bodies)
