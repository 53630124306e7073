"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from importlib.util import find_spec

import pytest
from helpers import ROOT

from dab_mm.cli import main
from dab_mm.config_files import CONFIG_DIR
from dab_mm.data.images import images_in

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
needs_onnx = pytest.mark.skipif(not find_spec("onnxscript"), reason="needs the export extra")


@pytest.mark.parametrize(
    "page", ["commands", "checkpoints", "models", pytest.param("export", marks=needs_onnx)]
)
def test_examples_run(page, checkpoints, shapes, moving_shapes, tmp_path, monkeypatch):
    """On small stand-ins for the files that they name."""
    checkpoint, image = str(checkpoints("detr_r50")), str(shapes / "images/val_0.png")
    frames = moving_shapes / "val/c/img1"
    names = dict(CHECKPOINT=checkpoint, IMAGE=image, IMAGES=shapes / "images", TRUTH=shapes)
    names |= dict(FOOTAGE=frames, FRAMES=images_in(frames), checkpoint=checkpoint)
    text = (ROOT / f"docs/{page}.md").read_text()
    text = re.sub(r"hf://\S+|work_dirs/demo/model\.pth", checkpoint, text)
    text = re.sub(r"work_dirs/\S+\.png", image, text)

    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL)
    assert examples
    for language, code in examples:
        if language == "python":
            exec(f"import dab_mm\n{code}", dict(names))
        else:
            main([str(names.get(word, word)) for word in shlex.split(code)[1:]])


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
