"""llama-server's flags, as ours. Each is followed, or changes nothing and says so, or is refused by name.

In the tables, a key lists a flag's spellings, and ends in = if the flag takes a value.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from forerun.errors import ForerunError

if TYPE_CHECKING:
    from forerun.load import Checkpoint

_T = TypeVar("_T")

HELP = (
    "llama-server's flags are taken too, such as -m, -hf, -c, -n, -np, -t, -ub, -ctk, -ngl and -md. One "
    "that changes nothing here, such as --mlock, gets a note. One that forerun cannot follow is refused."
)


def _table(rows: Mapping[str, _T]) -> dict[str, tuple[bool, _T]]:
    """From each spelling to whether it takes a value, and its row."""
    return {flag: (key.endswith("="), row) for key, row in rows.items() for flag in key.rstrip("=").split()}


_RENAMED = _table(
    {
        "-a=": "--alias",
        "-c --ctx-size=": "--context",
        "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf=": "--draft",
        "-mm=": "--mmproj",
        "-ncmoe --n-cpu-moe=": "--cpu-experts",
        "-np=": "--parallel",
        "-t=": "--threads",
        "-hft=": "--hf-token",
        "-n --predict --n-predict=": "--max-tokens",
        "-s=": "--seed",
        "--typical=": "--typical-p",
        "--top-nsigma=": "--top-n-sigma",
        "--mirostat-lr=": "--mirostat-eta",
        "--mirostat-ent=": "--mirostat-tau",
        "-j=": "--json-schema",
        "-r --reverse-prompt=": "--stop",
        "--sleep-idle-seconds=": "--keep-alive",
    }
)
# Values with which llama-server is left to choose.
_AUTOMATIC = {
    "--context": ("0",),
    "--parallel": ("-1",),
    "--threads": ("-1", "0"),
    "--max-tokens": ("-1", "-2"),
    "--seed": ("-1",),
}

_PLACED = "--device, --gpu-layers and --cpu-experts say where a model lies"
_COPIED = "the weights are repacked into ordinary memory, and are neither mapped nor locked"
_THREADS = "forerun places its own threads, and --threads counts them"
_PREFIXES = "the cache keeps every prefix that --memory has room for"
_DRAFTS = "--draft names who guesses, and forerun sizes the guesses by what they cost"
_NO_SWITCH = "forerun has no such switch"
_PLAIN_LOG = "the log is plain text on standard error"
_NEEDLESS = _table(
    {
        "--jinja": "the chat template is always run as Jinja",
        "-fa --flash-attn": "attention always runs in tiles",
        "-ncffn --n-cpu-ffn=": _PLACED,
        "-sm --split-mode -ts --tensor-split -mg --main-gpu -ot --override-tensor --moe-cache-mib=": _PLACED,
        "-kvo --kv-offload -nkvo --no-kv-offload --op-offload --no-op-offload": _PLACED,
        "-fit --fit": "the context is always fitted to the memory",
        "-fitt --fit-target -fitc --fit-ctx=": "--memory and --context say what must fit",
        "-b --batch-size=": "a step takes --prefill-chunk tokens of prompts, which is -ub",
        "--mlock --mmap --no-mmap -dio --direct-io -ndio --no-direct-io --repack -nr --no-repack": _COPIED,
        "-lm --load-mode -lzm --lazy-mode=": _COPIED,
        "-tb --threads-batch --threads-http --numa --prio --prio-batch --poll --poll-batch=": _THREADS,
        "-C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch=": _THREADS,
        "--cpu-strict --cpu-strict-batch=": _THREADS,
        "--metrics": "/metrics is always served",
        "--embedding --embeddings --rerank --reranking": "a model is served for what it was made for",
        "-cb --cont-batching -nocb --no-cont-batching": "requests always share a batch",
        "--ui --webui --no-ui --no-webui": "the playground is always served",
        "--slots --no-slots --props": "no route shows a prompt or changes a setting",
        "--warmup --no-warmup --perf --no-perf --check-tensors --no-host": _NO_SWITCH,
        "-bs --backend-sampling": _NO_SWITCH,
        "--no-context-shift": "a full context always ends the answer",
        "--keep=": "a full context ends the answer, and nothing is shifted out",
        "--cache-prompt --no-cache-prompt -kvu --kv-unified -no-kvu --no-kv-unified --swa-full": _PREFIXES,
        "--cache-idle-slots --no-cache-idle-slots": _PREFIXES,
        "--cache-reuse -cram --cache-ram -sps --slot-prompt-similarity -dt --defrag-thold=": _PREFIXES,
        "-ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step=": _PREFIXES,
        "--slot-save-path=": "--disk-cache SIZE keeps the cache on disk",
        "--draft-min --draft-n-min --draft-p-min --draft-p-split --spec-type=": _DRAFTS,
        "--spec-draft-n-min --spec-draft-p-min --spec-draft-p-split=": _DRAFTS,
        "-devd --device-draft --spec-draft-device -td --threads-draft --spec-draft-threads=": _DRAFTS,
        "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -cd --ctx-size-draft=": _DRAFTS,
        "-ctkd --cache-type-k-draft --spec-draft-type-k=": _DRAFTS,
        "-ctvd --cache-type-v-draft --spec-draft-type-v=": _DRAFTS,
        "--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match -lcs -lcd=": _DRAFTS,
        "--spec-default": _DRAFTS,
        "--no-mmproj --no-mmproj-auto --no-mmproj-offload": "a vision tower loads only when a picture comes",
        "--prefill-assistant": "a last message of the assistant is always continued",
        "-to --timeout --sse-ping-interval=": "a reply never times out, and a stream has heartbeats",
        "--models-max=": "--memory says how many models are loaded at once",
        "--models-autoload": "a model is always loaded when a request names it",
        "--log-colors --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps": _PLAIN_LOG,
        "--dynatemp-exp --adaptive-decay=": "its sampler is off",
    }
)
_MAY_TAKE_A_VALUE = ("-fa", "--flash-attn", "-fit", "--fit", "--log-colors")
_SWITCH_VALUES = ("on", "off", "auto", "true", "false", "enabled", "disabled", "1", "0", "-1")

_OWN_CONFIG = "a model runs as its own files describe it"
_NO_SAMPLER = "it has no such sampler"
# Why each cannot be followed, and then the values with which it asks for nothing.
_LACKING: dict[str, tuple[bool, tuple[str, ...]]] = _table(
    {
        "--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --override-kv=": (_OWN_CONFIG,),
        "--yarn-orig-ctx --yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast=": (
            _OWN_CONFIG,
        ),
        "--embd-normalize=": ("a model's own files say whether its vectors are normalized",),
        "--lora-scaled --lora-init-without-apply": ("--lora merges one adapter, at its own scale",),
        "--control-vector --control-vector-scaled --control-vector-layer-range": (
            "it has no control vectors",
        ),
        "-mmu --mmproj-url=": ("--mmproj names a file on this machine",),
        "--dynatemp-range=": (_NO_SAMPLER, "0", "0.0"),
        "--adaptive-target=": (_NO_SAMPLER, "-1", "-1.0"),
        "--sampler-seq --sampling-seq=": ("--samplers takes their whole names",),
        "--context-shift": ("a full context ends the answer",),
        "--no-jinja": ("the chat template is always run as Jinja",),
        "--reasoning-format=": ("reasoning is always returned apart", "auto", "deepseek"),
        "--skip-chat-parsing": ("reasoning and calls are always returned apart",),
        "--no-prefill-assistant": ("a last message of the assistant is always continued",),
        "-sp --special": ("control tokens are left out of a reply's text",),
        "--spm-infill": ("a model's tokens say in which order it reads a prefix and a suffix",),
        "--ssl-key-file --ssl-cert-file=": ("it speaks plain HTTP, and needs a proxy in front for TLS",),
        "--api-prefix --path=": ("its routes and its page are fixed",),
        "--log-file=": (_PLAIN_LOG,),
        "-mu --model-url -dr --docker-repo=": ("models come from the Hugging Face hub or from a path",),
        "--models-dir=": ("models are named one by one, as in `forerun serve FOLDER/*.gguf`",),
        "--models-preset=": ("models are named in a TOML file, which --config takes",),
        "--rpc=": ("it has no RPC servers",),
    }
)

_EVERY_LAYER = 999
_CACHE_TYPES = {"f16": "f16", "q8_0": "q8", "q4_0": "q4"}
_LOG_LEVELS = ("error", "error", "warning", "info", "debug", "debug")
_THINKING = {"on": True, "off": False, "auto": None}
_SHORT = re.compile(r"-[A-Za-z][\w-]+")
_BIAS = re.compile(r"(\d+)([-+](?:inf|\d+\.?\d*|\.\d+))")


@dataclass
class _Translation:
    """Our arguments so far, and the parts of those that several flags make together."""

    ours: list[str] = field(default_factory=list)
    cache: dict[str, str] = field(default_factory=dict)
    hub: dict[str, str] = field(default_factory=dict)
    objects: dict[str, dict[str, Any]] = field(default_factory=dict)  # by our flag, which takes JSON

    def add(self, flag: str, *values: object) -> None:
        self.ours += [f"{flag}={value}" for value in values]

    def merge(self, flag: str, part: Mapping[str, Any]) -> None:
        self.objects.setdefault(flag, {}).update(part)

    def finished(self) -> list[str]:
        if self.cache:
            if any(argument.startswith("--kv=") for argument in self.ours):
                raise ForerunError("--kv says the same as -ctk and -ctv; give one or the other")
            keys, values = (self.cache.get(side, "f16") for side in "kv")
            self.add("--kv", keys if keys == values else f"{keys}-{values}")
        if self.hub:
            if (name := self.hub.get("repo")) is None:
                raise ForerunError("--hf-file needs -hf, which names its repository")
            self.ours.append(f"{name.partition(':')[0]}:{self.hub['file']}" if "file" in self.hub else name)
        for flag, value in self.objects.items():
            self.add(flag, json.dumps(value))
        return self.ours


def _choice(value: str, choices: Mapping[str, _T]) -> _T:
    if value not in choices:
        raise ValueError(f"one of {', '.join(choices)}")
    return choices[value]


def _count(value: str, most: int) -> int:
    if not value.isdecimal():
        raise ValueError("a whole number")
    return min(int(value), most)


def _text_of(path: str) -> str:
    from forerun.load.text import read_file

    return read_file(Path(path))


def _keys(line: _Translation, path: str) -> None:
    if not (keys := [x for x in map(str.strip, _text_of(path).splitlines()) if x and not x.startswith("#")]):
        raise ValueError("a file with a key on each line")
    line.add("--api-key", *keys)


def _json_part(flag: str) -> Callable[[_Translation, str], None]:
    def merge(line: _Translation, value: str) -> None:
        try:
            line.merge(flag, {**json.loads(value)})
        except (ValueError, TypeError, RecursionError):
            raise ValueError("a JSON object") from None

    return merge


def _bias(line: _Translation, value: str) -> None:
    if found := _BIAS.fullmatch(value):
        line.merge("--logit-bias", {found[1]: float(found[2])})
    else:
        _json_part("--logit-bias")(line, value)


def _thinking(line: _Translation, wanted: bool | None) -> None:
    if wanted is not None:
        line.merge("--chat-template-kwargs", {"enable_thinking": wanted})


def _effort(line: _Translation, value: str) -> None:
    if value != "default":
        line.merge("--chat-template-kwargs", {"reasoning_effort": value})


def _breaker(line: _Translation, value: str) -> None:
    if value == "none":
        raise ValueError("a text, since a request alone can ask for no breakers")
    line.add("--dry-sequence-breakers", value.replace("\\n", "\n").replace("\\t", "\t"))


def _device(line: _Translation, value: str) -> None:
    line.add("--device", {"none": "cpu", "CUDA0": "cuda"}.get(value, value))


def _gpu_layers(line: _Translation, value: str) -> None:
    if value in ("all", "-2"):
        line.add("--gpu-layers", _EVERY_LAYER)
    elif value not in ("auto", "-1"):  # which take as many as fit
        line.add("--gpu-layers", _count(value, _EVERY_LAYER))


# Each raises ValueError with what its value must be.
_CONVERTED: dict[str, tuple[bool, Callable[[_Translation, str], object]]] = _table(
    {
        "-m --model=": lambda line, value: line.ours.append(value),
        "-hf -hfr --hf-repo=": lambda line, value: line.hub.update(repo=value),
        "-hff --hf-file=": lambda line, value: line.hub.update(file=value),
        "-ctk --cache-type-k=": lambda line, value: line.cache.update(k=_choice(value, _CACHE_TYPES)),
        "-ctv --cache-type-v=": lambda line, value: line.cache.update(v=_choice(value, _CACHE_TYPES)),
        "-ub --ubatch-size=": lambda line, value: line.add("--prefill-chunk", _count(value, 4096)),
        "--draft-max --draft-n --spec-draft-n-max=": lambda line, x: line.add("--draft-depth", _count(x, 64)),
        "-dev --device=": _device,
        "-ngl --gpu-layers --n-gpu-layers=": _gpu_layers,
        "-cmoe --cpu-moe": lambda line, _: line.add("--cpu-experts", _EVERY_LAYER),
        "-l --logit-bias=": _bias,
        "--dry-sequence-breaker=": _breaker,
        "--grammar-file=": lambda line, path: line.add("--grammar", _text_of(path)),
        "-jf --json-schema-file=": lambda line, path: line.add("--json-schema", _text_of(path)),
        "--chat-template-kwargs=": _json_part("--chat-template-kwargs"),
        "-rea --reasoning=": lambda line, value: _thinking(line, _choice(value, _THINKING)),
        "--reasoning-budget=": lambda line, value: _thinking(line, _choice(value, {"0": False, "-1": None})),
        "--reasoning-effort=": _effort,
        "--api-key-file=": _keys,
        "--cors-origins=": lambda line, value: line.add("--cors-origin", *map(str.strip, value.split(","))),
        "-v --verbose --log-verbose": lambda line, _: line.add("--log-level", "debug"),
        "--log-disable": lambda line, _: line.add("--log-level", "error"),
        "-lv --verbosity --log-verbosity=": lambda line, x: line.add(
            "--log-level", _LOG_LEVELS[_count(x, 5)]
        ),
    }
)


def check_pooling(checkpoint: "Checkpoint", stated: str) -> None:
    """`--pooling` is taken where it names what the model does anyway."""
    pipeline = checkpoint.pipeline
    own = "none" if pipeline is None else "rank" if pipeline.task == "rerank" else "+".join(pipeline.pooling)
    if (own := own.removesuffix("token")) != stated:
        raise ForerunError(
            f"forerun cannot follow --pooling {stated}: the model's files say {own}; leave it out"
        )


def translate(arguments: Sequence[str], valued: Collection[str]) -> tuple[list[str], list[str]]:
    """Our arguments, and notes for the user. `valued` names our flags that take a value."""
    left, line, notes = list(arguments), _Translation(), []
    while left and left[0] != "--":
        flag, equals, value = (argument := left.pop(0)).partition("=")
        row = _CONVERTED.get(flag) or _RENAMED.get(flag) or _NEEDLESS.get(flag) or _LACKING.get(flag)
        takes_value = row[0] if row else flag in valued
        if not equals and (takes_value or (flag in _MAY_TAKE_A_VALUE and left and left[0] in _SWITCH_VALUES)):
            if not left:
                raise ForerunError(f"{flag} needs a value")
            value = left.pop(0)
        if flag in _NEEDLESS:
            notes.append(f"{flag} changes nothing: {_NEEDLESS[flag][1]}")
        elif flag in _LACKING:
            reason, *harmless = _LACKING[flag][1]
            if value not in harmless:
                raise ForerunError(f"forerun cannot follow {flag}: {reason}; leave it out")
        elif flag in _CONVERTED:
            try:
                _CONVERTED[flag][1](line, value)
            except ValueError as error:
                raise ForerunError(f"{flag} must be {error}, not {value!r:.80}") from error
        elif not row and _SHORT.fullmatch(flag):  # which would be read as several flags of one letter
            raise ForerunError(f"forerun has no flag {flag}; leave it out")
        elif not takes_value:
            line.ours.append(argument)
        elif value not in _AUTOMATIC.get(own := _RENAMED[flag][1] if flag in _RENAMED else flag, ()):
            line.add(own, value)
    return line.finished() + left, notes
