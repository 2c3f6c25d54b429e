import json
from dataclasses import replace
from pathlib import Path

import pytest
from engine.rig import core_of

from forerun import LLM, ForerunError
from forerun.models import open_checkpoint, record_plan
from forerun.options import Options
from forerun.plan.layout import Layouts
from forerun.plan.weights import QuantType
from forerun.runtime.profile import check_writable, chosen_layouts, profile_path, save_layouts, tuned_layouts

FIXTURE = (Path(__file__).parent / "fixtures" / "layouts-v1.json").read_text()
TUNED = Layouts("0123", "0213", "0132")


@pytest.fixture(autouse=True)
def profiles(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_PROFILES", str(tmp_path))
    monkeypatch.setenv("FORERUN_ISA", "portable")
    monkeypatch.setattr("forerun.runtime.profile.cpu_name", lambda: "A CPU")
    return tmp_path


@pytest.fixture
def plan(tiny_folder):
    return record_plan(open_checkpoint(tiny_folder))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_of_version_1_is_found_under_its_name(plan, profiles, encoding):
    (profiles / "layouts-30de617f.json").write_text(FIXTURE, encoding=encoding, newline="\r\n")
    assert tuned_layouts(plan, 1) == TUNED


def test_saving_writes_that_format_and_leaves_nothing_else(plan, profiles):
    save_layouts(plan, 1, Layouts())
    path = save_layouts(plan, 1, TUNED)
    assert path.read_text() == FIXTURE
    assert list(profiles.iterdir()) == [path]


def test_forerun_home_moves_profiles_and_those_in_the_old_place_are_still_found(plan, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path / "data" / name)
    monkeypatch.delenv("FORERUN_PROFILES")
    monkeypatch.delenv("FORERUN_HOME")
    old = save_layouts(plan, 1, TUNED)
    assert old == tmp_path / "data" / "forerun" / "profiles" / "layouts-30de617f.json"

    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    assert tuned_layouts(plan, 1) == TUNED
    check_writable()
    assert (tmp_path / "home" / "profiles").is_dir()
    assert tuned_layouts(plan, 1) == TUNED
    assert save_layouts(plan, 1, Layouts()) == tmp_path / "home" / "profiles" / old.name
    assert tuned_layouts(plan, 1) == Layouts()
    assert old.read_text() == FIXTURE

    monkeypatch.setenv("FORERUN_PROFILES", str(tmp_path / "named"))
    assert tuned_layouts(plan, 1) is None
    assert save_layouts(plan, 1, TUNED) == tmp_path / "named" / old.name


def test_auto_takes_the_profile_and_a_named_layout_overrides_its_part(plan, tiny_folder):
    def layouts(**options):
        return core_of(LLM(tiny_folder, threads=1, draft="off", **options)).runner.layouts

    assert layouts() == Layouts()
    save_layouts(plan, 1, TUNED)
    assert layouts() == TUNED
    assert layouts(kv_layout="tiled") == Layouts("0123", "tiled", "tiled")
    assert layouts(compute_layout="0213") == replace(TUNED, compute="0213")


def test_a_profile_tuned_with_every_logical_cpu_serves_the_default_thread_count(plan, monkeypatch):
    monkeypatch.setattr("forerun.runtime.profile.usable_cpus", lambda: 16)
    save_layouts(plan, 16, TUNED)
    assert chosen_layouts(plan, Options(), 8) == TUNED
    assert chosen_layouts(plan, Options(threads=8), 8) == Layouts()
    save_layouts(plan, 8, Layouts())
    assert chosen_layouts(plan, Options(), 8) == Layouts()


def test_another_shape_type_or_machine_has_a_profile_of_its_own(plan, monkeypatch, caplog):
    save_layouts(plan, 1, TUNED)
    assert tuned_layouts(plan, 2) is None
    for change in ({"layers": 3}, {"keys": QuantType.Q8}, {"values": QuantType.Q4}):
        other = replace(plan.cache, paged=(replace(plan.cache.paged[0], **change),))
        assert tuned_layouts(replace(plan, cache=other), 1) is None
    monkeypatch.setattr("forerun.runtime.profile.cpu_name", lambda: "Another CPU")
    assert tuned_layouts(plan, 1) is None
    assert not caplog.records


def edited(**changes):
    return json.dumps(json.loads(FIXTURE) | changes).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "damaged"),
        (FIXTURE[:90].encode(), "damaged"),
        (b"[1]", "damaged"),
        (b"[" * 100_000, "damaged"),
        (b"\xff\xff\xff", "not valid UTF-8"),
        (edited(layouts=None), "damaged"),
        (edited(layouts={"compute": "0123", "prompt": [], "decode": "tiled"}), "damaged"),
        (edited(layouts={"compute": "0123", "prompt": "0000", "decode": "tiled"}), "lacks"),
        (edited(layouts={"compute": "3210", "prompt": "tiled", "decode": "tiled"}), "lacks"),
        (edited(version=2), "version 2"),
        (edited(machine={"cpu": "Another"}), "another machine"),
        (edited(model={}), "another model"),
        (None, "directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_profile_is_ignored_with_one_warning(plan, caplog, content, cause):
    path = profile_path(plan, 1)
    path.mkdir() if content is None else path.write_bytes(content)
    assert [tuned_layouts(plan, 1), tuned_layouts(plan, 1)] == [None, None]
    [warning] = caplog.messages
    assert cause in warning.removeprefix(f"ignoring the profile {path}")


def test_a_folder_that_cannot_be_written_is_named(plan, profiles, monkeypatch):
    (profiles / "file").touch()
    monkeypatch.setenv("FORERUN_PROFILES", str(profiles / "file" / "profiles"))
    assert tuned_layouts(plan, 1) is None
    for write in (check_writable, lambda: save_layouts(plan, 1, TUNED)):
        with pytest.raises(ForerunError, match="FORERUN_PROFILES"):
            write()
