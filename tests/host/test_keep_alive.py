import math

import pytest

from forerun import ForerunError
from forerun.host.entry import parse_keep_alive

# As Ollama reads them: JSON numbers are seconds, and text is Go's `time.ParseDuration`.
SECONDS = {
    0: [0, 0.0, "0", "0s", "-0", "-0m"],
    0.3: [0.3, "300ms", ".3s", "300000us", "300000\u00b5s"],
    5400: [5400, "5400", "1h30m", "1.5h", "+90m", "90m"],
    math.inf: [-1, -0.5, "-1", "-1m", "-1h30m", 10**37, "9999999h", math.inf],
}


@pytest.mark.parametrize("seconds", SECONDS)
def test_each_of_ollamas_forms_is_read(seconds):
    assert [parse_keep_alive(x) for x in SECONDS[seconds]] == pytest.approx([seconds] * len(SECONDS[seconds]))


@pytest.mark.parametrize("value", ["", "m", "5d", "5 m", "1h30", "soon", True, [5], math.nan])
def test_anything_else_is_refused(value):
    with pytest.raises(ForerunError, match=r"keep_alive must be .* such as 5m"):
        parse_keep_alive(value)
