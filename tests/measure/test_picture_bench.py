import vision

from forerun.measure import picture
from forerun.measure.settings import PictureSettings
from forerun.options import Options


def run(tmp_path, **settings):
    folder = vision.seeing_folder(tmp_path / "model")
    asked = PictureSettings(rounds=2, **settings)
    return picture.run(str(folder), Options(threads=1, weights="bf16"), asked, lambda text: None)


def test_each_round_encodes_the_picture_again(tmp_path):
    report = run(tmp_path)
    [ours] = report.arms
    towers, wholes = report.tower_seconds.samples, ours.first_token_seconds.samples
    assert len(towers) == 2
    assert all(0 < tower < whole for tower, whole in zip(towers, wholes, strict=True))
