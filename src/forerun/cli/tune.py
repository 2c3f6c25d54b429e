"""`forerun tune`: finds the fastest layouts for a model on this machine, and saves them."""

from pathlib import Path

from forerun.cli.flags import Json, Model
from forerun.cli.reports import write_report
from forerun.cli.terminal import progress_bar
from forerun.measure.outputs import check_plot
from forerun.measure.settings import TuneSettings
from forerun.options import Options


def tune(model: Model, *, as_json: Json = False, settings: TuneSettings, options: Options) -> None:
    """Find the fastest layouts of attention for a model on this machine, and save them for auto."""
    settings.check(options)
    if settings.plot is not None:
        check_plot(Path(settings.plot))
    from forerun.measure.tuning.plot import plot
    from forerun.measure.tuning.tuner import tune_layouts
    from forerun.runtime.gpus import unless_asked

    with progress_bar() as progress:
        report = tune_layouts(model, unless_asked(options), settings, progress)
    try:
        write_report(report, as_json)
    finally:  # a failed run is drawn too, and a failed drawing loses no report
        if settings.plot:
            plot(report, Path(settings.plot))
