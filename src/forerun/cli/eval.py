"""`forerun eval`: measures quality beside a baseline."""

from dataclasses import replace

from forerun.cli.flags import Json, Model
from forerun.cli.ranks import follow_if_second
from forerun.cli.reports import write_report
from forerun.cli.terminal import progress_line
from forerun.measure.settings import EvalSettings
from forerun.options import Options


def eval(model: Model, *, as_json: Json = False, settings: EvalSettings, options: Options) -> None:
    """Measure quality beside a baseline: perplexity, KL, ROUGE and retrieval."""
    from forerun.measure.quality.evaluate import evaluate

    follow_if_second(model, options if settings.generates else replace(options, draft="off"))
    with progress_line() as progress:
        report = evaluate(model, options, settings, progress)
    write_report(report, as_json)
