import json
from itertools import product

import pytest

from forerun.server.guard import AccessGuard
from forerun.server.protocols import endpoints

ASK = {"prompt": "a", "max_tokens": 1}


def status(server, **headers):
    return server.http.post("/v1/completions", json=ASK, headers=headers).status_code


def test_the_key_guards_everything_but_health_and_the_page(serve):
    server = serve(api_key="secret")
    paths = [path for endpoint in endpoints() for path in (endpoint.path, *endpoint.aliases)]
    for path in [*paths, "/metrics", "/openapi.json", "/nothing", "/health/", "/playground/none.js"]:
        for method in ("GET", "POST", "DELETE"):
            reply = server.http.request(method, path)
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer"), path
    for path in ("/health", "/", "/playground/app.js"):
        assert server.http.get(path).status_code == 200
    assert server.openai.models.list().data


@pytest.mark.parametrize("kind", [None, "text/plain", "application/x-www-form-urlencoded"])
def test_any_content_type_will_do_but_no_page_from_elsewhere_reaches_any_route(server, kind):
    headers = {"content-type": kind} if kind else {}
    assert server.http.post("/v1/completions", content=json.dumps(ASK), headers=headers).status_code == 200
    for endpoint, origin in product(endpoints(), ("http://page.test", "null")):
        sent = headers | {"origin": origin}
        reply = server.http.request(
            endpoint.methods[0], endpoint.path, content='{"model": "tiny"}', headers=sent
        )
        assert reply.status_code == 403, endpoint.path
        assert "--cors-origin" in reply.text
    assert server.http.head("/").status_code == 200


def test_only_the_very_key_will_do(serve):
    server = serve(api_key="secret")
    for wrong in (b"Bearer", b"Bearer secre", b"Bearer secrets", b"Basic secret", b"secret", b"Bearer \xff"):
        assert status(server, authorization=wrong) == 401
    assert status(server, authorization="bearer secret") == 200
    assert status(server, authorization="Bearer other", **{"x-api-key": "secret"}) == 200


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:80", "127.0.0.1:1", "[::1]:8080"])
def test_localhost_and_addresses_are_allowed_as_the_host(server, host):
    assert status(server, host=host) == 200


@pytest.mark.parametrize("host", ["rebound.test", "localhost.test", "127.0.0.1.test", "a@localhost", ""])
def test_a_rebound_name_is_refused(server, host):
    assert status(server, host=host, origin=f"http://{host}") == 403
    assert "--allowed-host" in server.http.get("/", headers={"host": host}).text


def test_a_host_can_be_allowed(serve):
    server = serve(allowed_hosts=["box"])
    assert (status(server, host="box:8080"), status(server, host="other")) == (200, 403)


@pytest.mark.parametrize("origin", ["http://page.test", "null", "http://127.0.0.1:1", "http://localhost"])
def test_a_page_on_another_origin_cannot_call(server, origin):
    assert status(server, origin=origin, **{"content-type": "text/plain"}) == 403
    asked = {"origin": origin, "access-control-request-method": "POST"}
    assert "access-control-allow-origin" not in server.http.options("/v1/completions", headers=asked).headers


def test_the_servers_own_page_can_call(server):
    assert status(server, origin=server.url) == 200


def test_a_listed_origin_gets_cors_and_still_needs_the_key(serve):
    server, page = serve(api_key="k", cors_origins=["http://page.test"]), {"origin": "http://page.test"}
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight = server.http.options("/v1/completions", headers=page | asked)
    refused = server.http.post("/v1/completions", json=ASK, headers=page)
    assert (preflight.status_code, refused.status_code) == (200, 401)
    assert {x.headers["access-control-allow-origin"] for x in (preflight, refused)} == {page["origin"]}
    assert status(server, **page, authorization="Bearer k") == 200
    assert status(server, origin="http://other.test", authorization="Bearer k") == 403


def test_flags_are_spelled_as_requests_will_spell_them():
    guard = AccessGuard.from_flags(
        "Box", ["a, b", "c"], ["LLM.test:80", "*"], ["HTTPS://Page.test:443/", "http://a:8080"]
    )
    assert guard == AccessGuard(
        keys=["a", "b", "c"], hosts=["box", "llm.test", "*"], origins=["https://page.test", "http://a:8080"]
    )


@pytest.mark.parametrize("path", ["/playground/..%2Fapp.py", "/playground/", "/docs", "/v1/audio/speech"])
def test_a_path_names_no_file(server, path):
    reply = server.http.get(path)
    assert reply.status_code == 404
    assert "/openapi.json" in reply.json()["error"]["message"]


def test_a_request_names_no_model_to_load(server, kin_folder):
    replies = [
        server.http.post("/v1/completions", json=ASK | {"seed": 1, "logprobs": 1, "model": name}).json()
        for name in ("tiny", str(kin_folder))
    ]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert replies[1]["model"] == "tiny"
