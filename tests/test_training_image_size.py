"""A checkpoint knows how large its training images were before they were resized."""

import pytest
from helpers import fine_tuning

from dab_mm import load_model
from dab_mm.checkpoints import native
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.cli import main
from dab_mm.data.images import read_image
from dab_mm.errors import InputError


@pytest.mark.parametrize(
    ("recipe", "data"),
    [
        ("dab_detr_finetune", "shapes"),
        pytest.param("transcenter_finetune", "moving_shapes", marks=pytest.mark.slow),
    ],
)
def test_training_stores_it_and_convert_keeps_it(recipe, data, request, tmp_path):
    folder = request.getfixturevalue(data)
    main(fine_tuning(recipe, folder, tmp_path))
    main(["convert", str(tmp_path / "best.pth"), str(tmp_path / "converted.pth")])
    files = [
        path for path in folder.rglob("*.[jp][pn]g") if "train" in str(path.relative_to(folder))
    ]
    sizes = {tuple(sorted(read_image(file).shape[:2], reverse=True)) for file in files}
    checkpoints = list(tmp_path.glob("*.pth"))
    assert len(checkpoints) > 2  # a step's too
    for checkpoint in checkpoints:
        assert read_checkpoint(checkpoint).training_image_size in sizes


@pytest.mark.parametrize("size", [(640, 0), (480, 640), "large", 640])
def test_a_damaged_one_is_refused(size, checkpoints, tmp_path):
    checkpoint = read_checkpoint(checkpoints("detr_r50"))
    native.write_with_notes(tmp_path / "bad.pth", checkpoint, training_image_size=size)
    with pytest.raises(InputError, match=r"bad\.pth: its training_image_size"):
        load_model(tmp_path / "bad.pth")
