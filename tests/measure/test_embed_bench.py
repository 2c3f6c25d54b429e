import encoders
import pytest

from forerun import ForerunError
from forerun.measure import embed
from forerun.measure.settings import EmbedSettings
from forerun.options import Options


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = encoders.write("bert", tmp_path_factory.mktemp("bert"))
    encoders.declare(path, {"pooling_mode": "mean"})
    return path


def run(folder, tmp_path, texts="a ferry\r\n\r\nthe tide is out\r\n", **settings):
    (file := tmp_path / "texts.txt").write_text(texts, encoding="utf-8-sig")
    asked = EmbedSettings(rounds=2, count=8, texts=str(file), **settings)
    asked.check(options := Options(threads=1, weights="bf16"))
    return embed.run(str(folder), options, asked, lambda text: None)


def test_a_peer_is_timed_in_each_round_on_the_same_texts(folder, tmp_path):
    sections = run(folder, tmp_path, peer=["sentence-transformers"]).sections
    assert {title: (x.texts, x.calls) for title, x in sections.items()} == {"batch": (8, 1), "single": (2, 2)}
    for ours, theirs in (x.arms for x in sections.values()):
        assert len(ours.texts_per_second.samples) == len(theirs.times.samples) == 2
        assert theirs.least_cosine > 0.9999


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"texts": "\n \n"}, "holds no text"),
        ({"peer": ["sh"]}, "needs a GGUF file"),
        ({"peer": ["http://127.0.0.1:1"]}, "is a server"),
        ({"peer_file": ["a.gguf"]}, "add --peer llama.cpp"),
        ({"only": ["passages"]}, "with --texts"),
    ],
)
def test_what_cannot_be_measured_is_refused(folder, tmp_path, settings, cause):
    with pytest.raises(ForerunError, match=cause):
        run(folder, tmp_path, **settings)
