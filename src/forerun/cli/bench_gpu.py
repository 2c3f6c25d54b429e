"""`forerun bench --gpu FILE`."""

from dataclasses import asdict
from pathlib import Path

from forerun.backends.cuda import choice
from forerun.cli.terminal import progress_line, write, write_json
from forerun.errors import ForerunError
from forerun.measure.settings import ROUNDS


def bench_gpu(path: Path, model: str | None, rounds: int | None, as_json: bool) -> None:
    if model is not None:
        raise ForerunError("--gpu runs on random weights; leave out MODEL, or use --device cuda")
    if obstacle := choice.obstacle():
        raise ForerunError(f"--gpu needs a GPU, but {obstacle}")
    from forerun.measure.gpu.report import measure

    try:
        file = path.open("w", encoding="utf-8")
    except OSError as error:
        raise ForerunError(f"cannot write the report to {path}: {error.strerror}") from error
    with file, progress_line() as progress:
        report = measure(rounds or ROUNDS, progress)
        file.write(report.markdown())
    if as_json:
        write_json(asdict(report))
    else:
        write(report.markdown())
    if failed := [check.name for check in report.checks if check.faults]:
        raise ForerunError(f"the GPU failed these checks: {', '.join(failed)}; use device=cpu")
