"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import ROOT, small_config
from own_parts import forgetting_parts  # noqa: F401

import dab_mm.apis.models
import dab_mm.commands.stock  # noqa: F401  (both before `read_config` is replaced)
from dab_mm.cli import main
from dab_mm.config_files import CONFIG_DIR, read_config
from dab_mm.data.images import images_in
from dab_mm.training.budget import Timing

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
needs_onnx = pytest.mark.skipif(not find_spec("onnxscript"), reason="needs the export extra")


@pytest.fixture
def brief_runs(checkpoints, monkeypatch):
    """Our configs, narrowed and cut to a step or two."""
    pretrained = dict(type="Pretrained", checkpoint=str(checkpoints("detr_r50")))

    def brief(name):
        if "work_dirs" in name or "_base_" in name:
            return read_config(name)
        cfg = small_config(Path(name).stem)
        cfg.model.backbone.init_cfg = None if "tracker" in cfg.model else pretrained
        cfg.train_cfg.update(
            {"max_iters": 2} if "max_iters" in cfg.train_cfg else {"max_epochs": 1}
        )
        cfg.param_scheduler = None
        return cfg

    monkeypatch.setattr("dab_mm.config_files.read_config", brief)
    monkeypatch.setattr("dab_mm.training.plan.CPU_STEPS", 4)
    monkeypatch.setattr("dab_mm.training.starting.PRETRAINED_DETECTOR", pretrained["checkpoint"])
    monkeypatch.setattr("dab_mm.training.trial.MIN_AP_OF_KNOWN_OBJECTS", 0)
    monkeypatch.setattr("dab_mm.training.preparing.time_run", lambda *_: Timing(0, 10**4, 10**4))


@pytest.mark.parametrize(
    "page",
    [
        *("README", "docs/commands", "docs/inputs", "docs/scores", "docs/checkpoints"),
        *("docs/models", "docs/extending", "docs/data", "docs/reliability"),
        *(
            "docs/finetuning",
            "docs/training",
            "docs/tracking",
            "docs/tracker",
            "docs/transcenter",
            "docs/large_pictures",
            pytest.param("docs/export", marks=needs_onnx),
            pytest.param("docs/int8", marks=[needs_onnx, pytest.mark.slow]),
        ),
    ],
)
@pytest.mark.current_stack
@pytest.mark.usefixtures("forgetting_parts")
def test_examples_run(page, checkpoints, shapes, moving_shapes, request, tmp_path, monkeypatch):
    """On small stand-ins for the files that they name."""
    checkpoint, image = str(checkpoints("detr_r50")), str(shapes / "images/val_0.png")
    frames, images = moving_shapes / "val/c/img1", shapes / "images"
    names = dict(CHECKPOINT=checkpoint, checkpoint=checkpoint, FRAMES=images_in(frames))
    names |= dict(COCO_FOLDER=shapes, cells=shapes, MOT_FOLDER=moving_shapes)
    names |= {"photos": images, "labels.json": shapes, "street.mp4": frames, "person": "circle"}
    names["DIR"] = moving_shapes if page in ("docs/tracking", "docs/transcenter") else shapes
    text = (ROOT / f"{page}.md").read_text().replace("\\\n", "")
    text = re.sub(r'hf://[^\s"]+|work_dirs/demo/model\.pth', checkpoint, text)
    text = re.sub(r"work_dirs/\S+\.png|photo\.jpg", image, text)
    text = text.replace('"labels.json"', repr(str(shapes)))
    text = text.replace("MOT17-09-FRCNN", "sequence")
    if re.search(r"train(\.py)?( \S+)? --data", text):
        request.getfixturevalue("brief_runs")

    monkeypatch.chdir(tmp_path)
    sequence = shutil.copytree(frames.parent, tmp_path / "sequence")
    (sequence / "det").mkdir(exist_ok=True)
    shutil.copy(sequence / "gt/gt.txt", sequence / "det/det.txt")
    examples = re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL)
    assert examples
    for language, code in examples:
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
            continue
        if language == "python":
            exec(f"import dab_mm\n{code}", dict(names))
            continue
        for line in re.sub(r"python tools/(\w+)\.py", r"dab-mm \1", code).splitlines():
            if line.startswith("dab-mm") and "[" not in line:  # brackets mark a synopsis
                main([str(names.get(word, word)) for word in shlex.split(line)[1:]])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_names(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", text):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    for name in re.findall(r"(?<![\w/.])(?:configs/)?(\w+_(?:r50|r101|finetune)\w*)", text):
        assert (CONFIG_DIR / f"{name}.py").exists()


def test_the_head_of_the_speed_table_repeats_the_full_table():
    text = (ROOT / "docs/benchmarks.md").read_text()
    head, full_table = text.split("### The full table")
    rows = re.findall(r"^(\| .+ \| \d+ \|) ([\d.]+x) \|$", head, re.MULTILINE)
    assert rows
    for work_and_time, ratio in rows:
        assert re.search(f"{re.escape(work_and_time)}.* {re.escape(ratio)} stock", full_table)
