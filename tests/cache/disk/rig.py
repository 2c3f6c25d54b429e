"""What the disk cache's tests share."""

from engine.rig import bits, text

from forerun import LLM, SamplingParams

PARAMS = SamplingParams(max_tokens=6, temperature=1.0, seed=3, logprobs=2, ignore_eos=True)
PROMPT = text(200)
_WITHOUT = {}  # the bits that engines with no disk cache gave


def load(model, **options):
    return LLM(model, **{"threads": 1, "draft": "off", "disk_cache": "100MB"} | options)


def run(model, prompt=PROMPT, params=PARAMS, **options):
    """One request in the life of one engine."""
    with load(model, **options) as llm:
        return llm.generate(prompt, params)


def cached(model, prompt=PROMPT, **options):
    """The tokens that a new engine gets from the disk, once it has given the bits of one with no disk."""
    output = run(model, prompt, **options)
    options |= {"disk_cache": None}
    files = [x.stat().st_ctime_ns for path in (model, options.get("lora", model)) for x in path.iterdir()]
    if (case := repr([model, files, prompt, options])) not in _WITHOUT:
        _WITHOUT[case] = bits(run(model, prompt, **options))
    assert bits(output) == _WITHOUT[case]
    return output.stats.cached_tokens


def entries(disk, pattern="*"):
    """The head of the latest text first, and what would be evicted next last."""
    return sorted(disk.glob(f"*/{pattern}"), key=lambda path: -path.stat().st_mtime_ns)


def blocks_taken(disk):
    """By the entries and their folders, as `du` counts."""
    return sum(path.stat().st_blocks * 512 for path in {y for x in entries(disk) for y in (x, x.parent)})


def warnings(caplog):
    return [x.getMessage() for x in caplog.records if x.levelname == "WARNING"]
