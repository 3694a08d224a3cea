import shutil

import pytest
from conftest import EXAMPLES, cli

from ccfftool import write_run


@pytest.mark.parametrize("name", ["astronaut.jpg", "astronaut_turned.jpg"])
def test_a_face_comes_out_at_each_angle(name, tmp_path, frontalizer, clean):
    assert cli("rotate", EXAMPLES / name, "--yaw", "-45,0,30,60", "--out", tmp_path).returncode == 0
    for yaw in (-45, 0, 30, 60):
        (face,) = frontalizer.faces(tmp_path / f"{name}_0_yaw{yaw:+}.jpg")
        assert face.yaw == pytest.approx(yaw, abs=13) and face.embedding @ clean.embedding > 0.4


def test_its_pictures_are_never_inputs_and_other_files_are_never_replaced(
    gallery, frontalizer, tmp_path
):
    job = ["rotate", gallery, "--yaw", "15", "--out", gallery / "turned"]
    assert cli(*job).returncode == 0
    shutil.copy(gallery / "sky.jpg", mine := gallery / "turned/a.jpg_0_yaw+15.jpg")
    done = cli(*job)
    assert done.returncode == 1 and "in the way" in done.stderr and "from 4 photos" in done.stderr
    assert mine.read_bytes() == (gallery / "sky.jpg").read_bytes()
    assert write_run(frontalizer, gallery, tmp_path / "out").total == 4
    assert "holds other files" in cli("rotate", gallery, "--out", gallery / "trip").stderr


@pytest.mark.parametrize("yaw", ["91", "left", "15,,30", "nan"])
def test_a_bad_angle_is_wrong_usage(yaw, tmp_path):
    assert cli("rotate", EXAMPLES, "--yaw", yaw, "--out", tmp_path).returncode == 2
