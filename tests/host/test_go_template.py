"""The expected texts are what Ollama 0.24 renders from these templates."""

import pytest
import tiny
from stores import put_in_ollama

from forerun import LLM, ForerunError
from forerun.host.catalog import Catalog
from forerun.host.details import details
from forerun.host.go_template import as_jinja
from forerun.load.sandbox import compile_template

TURNS = [("system", "S"), ("user", "a"), ("user", "b"), ("assistant", "{{ c }}"), ("user", "d")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
CASES = {
    "{{ if .System }}<{{ .System }}>{{ end }}[{{ .Prompt }}]": "<S>[a\n\nb]{{ c }}[d]",
    "[{{ .Prompt }}]{{ if true }}{{ .Response }}.{{ end }}|": "[a\n\nb]{{ c }}.|[d]",
    """{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
{{- if eq .Role "user" "system" }}U:{{ .Content }};{{ if $last }}A:{{ end }}
{{- else if ne .Role "tool" }}A:{{ .Content }};{{ end }}
{{- end }}""": "U:S;U:a\n\nb;A:{{ c }};U:d;A:",
    """{{ $all := "" }}{{/* }} */}}{{ range .Messages }}{{ if eq .Role `system` }}{{ continue }}{{ end }}
{{- $all = printf "%s\\t%v" $all .Role }}{{ end }}{{ $all }}""": "\tuser\tassistant\tuser",
    """{{ $n := 1 }}{{ with .System }}{{ $n := . }}{{ $n }}{{ else }}none{{ end }}{{ $n }}
{{ (index .Messages 1).Content | json }}
{{- len .Messages }} {% "}}" %}é\\n""": 'S1\n"a\\n\\nb"4 {% "}}" %}é\\n',
    """{{ if .Tools }}{{ range .Tools }}{{ toTypeScriptType . }}{{ end }}{{ end }}
{{- range .Messages }}{{ or .ToolCalls .Thinking "-" }}{{ end }}""": "----",
}


def render(source, **variables):
    return compile_template(as_jinja(source))({"messages": MESSAGES, "added_bos": "", **variables})


@pytest.mark.parametrize("source", CASES, ids=range(len(CASES)))
def test_a_template_writes_what_it_does_in_ollama(source):
    assert render(source) == CASES[source]


def test_a_template_hears_whether_to_think():
    source = "{{ len .Messages }}{{ if .IsThinkSet }}{{ if .Think }} on{{ else }} off{{ end }}{{ end }}"
    assert [render(source), *(render(source, enable_thinking=x) for x in (True, False))] == [
        "4",
        "4 on",
        "4 off",
    ]


def test_a_prompt_starts_with_one_bos():
    assert [render(x + "{{ len .Messages }}", added_bos="<s>") for x in ("", "<s>")] == ["<s>4"] * 2


@pytest.mark.parametrize(
    "action",
    ["if .A", "end", "else", "$x", "(.A", ".A)", ".A .B", "not", '"a', "break", "(" * 5000, "\0"],
    ids=len,
)
def test_a_malformed_template_is_not_translated(action):
    assert as_jinja("{{ " + action + " }}") is None


def test_a_model_with_only_a_go_template_chats_through_it(machine, tiny_folder):
    bare = tiny.write_gguf(tiny_folder, machine / "m.gguf", metadata={"tokenizer.chat_template": None})
    source = """{{ range .Messages }}{{ if eq .Content "odd" }}{{ html . }}{{ end }}
{{- .Role }}: {{ .Content }}; {{ end }}assistant:"""
    put_in_ollama(machine / "ollama", "registry.ollama.ai/library/m/latest", model=bare, template=source)
    entry = Catalog().get("m")
    assert (entry.notes, details(entry).capabilities) == ((), ("completion",))
    with LLM(entry.source, threads=1, **entry.settings) as llm:
        expected = llm.tokenize("system: S; user: a; assistant:", add_special=True)
        assert llm.tokenize(MESSAGES[:2]) == expected
        assert "weather" in llm.detokenize(llm.tokenize(MESSAGES[:2], tools=[{"name": "weather"}]))
        with pytest.raises(ForerunError, match="Go's html, which forerun lacks"):
            llm.tokenize([{"role": "user", "content": "odd"}])
