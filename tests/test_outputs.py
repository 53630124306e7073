"""No command replaces a file that it didn't write, and results outlast whatever else fails."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dab_mm import InputError
from dab_mm.cli import main
from dab_mm.cli.signals import Terminated, sigterm_as_interrupt
from dab_mm.outputs import RECORD, Outputs


def run(*arguments):
    main(list(map(str, arguments)))


def write(outputs, name, text="ours"):
    with outputs.writing(name) as draft:
        draft.write_text(text)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != RECORD)


def test_only_an_unchanged_file_from_the_same_inputs_is_replaced(tmp_path):
    (tmp_path / "a/input").mkdir(parents=True)
    write(Outputs(tmp_path / "a/out", tmp_path / "a/input"), "deep/x.txt", "one")
    (tmp_path / "a").rename(tmp_path / "b")
    out, source = tmp_path / "b/out", tmp_path / "b/input"
    write(Outputs(out, source), "deep/x.txt", "two")
    with pytest.raises(InputError, match=r"x\.txt: is not replaced.* from another input"):
        write(Outputs(out, tmp_path), "deep/x.txt")
    with pytest.raises(InputError, match="it is an input"):
        write(Outputs(out, source, keep=[out / "deep/x.txt"]), "deep/x.txt")
    (out / "deep/x.txt").write_text("own")
    with pytest.raises(InputError, match="changed since"):
        write(Outputs(out, source), "deep/x.txt")
    Outputs(out, source).remove("deep/x.txt")
    assert (out / "deep/x.txt").read_text() == "own" and names_in(out / "deep") == ["x.txt"]


def test_finished_work_is_kept_when_its_name_was_taken_meanwhile(tmp_path):
    first, same, other = (Outputs(tmp_path, source) for source in ("a", "a", "b"))
    with first.writing("x.txt") as draft:
        draft.write_text("first")
        write(same, "x.txt", "same")
    with pytest.raises(InputError, match=r"new one is .*y_2\.txt"), first.writing("y.txt") as draft:
        draft.write_text("first")
        write(other, "y.txt", "other")
    texts = {name: (tmp_path / name).read_text() for name in names_in(tmp_path)}
    assert texts == {"x.txt": "first", "y.txt": "other", "y_2.txt": "first"}


def test_the_record_stays_small_and_survives_a_cut_line(tmp_path):
    bystander = Outputs(tmp_path, "b")
    write(bystander, "kept.txt")
    for number in range(400):
        outputs = Outputs(tmp_path, "a")
        write(outputs, "x.txt", str(number))
        write(outputs, f"{number}.txt")
        outputs.remove(f"{number}.txt")
    assert len((tmp_path / RECORD).read_text().splitlines()) < 120
    with (tmp_path / RECORD).open("a") as record:
        record.write('\n["x.t')
    write(bystander, "new.txt")
    assert sorted(bystander.owned()) == ["kept.txt", "new.txt"] and bystander.is_output("x.txt")
    assert Outputs(tmp_path, "a").owned() == ["x.txt"]


@pytest.mark.parametrize("command, name", [("convert", "x.pth"), ("export", "x.onnx")])
def test_a_place_that_is_taken_is_refused_before_the_checkpoint_is_read(command, name, tmp_path):
    (tmp_path / name).write_text("mine")
    for out, cause in ((name, "is not replaced"), (f"{name}/a/{name}", "is not a folder")):
        with pytest.raises(SystemExit, match=f"{name}: {cause}"):
            run(command, "absent.pth", tmp_path / out)
    assert (tmp_path / name).read_text() == "mine"


def test_convert_replaces_its_own_file_but_never_its_source(checkpoints, tmp_path):
    source = shutil.copy(checkpoints("detr_r50"), tmp_path / "a.pth")
    for _ in range(2):
        run("convert", source, tmp_path / "b.pth")
    for path in (source, tmp_path / "b.pth"):
        with pytest.raises(SystemExit, match="it is an input"):
            run("convert", path, path)
    assert source.read_bytes() == checkpoints("detr_r50").read_bytes()


def test_sigterm_interrupts_once_and_only_while_a_command_runs():
    before = signal.getsignal(signal.SIGTERM)
    with sigterm_as_interrupt():
        with pytest.raises(Terminated):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == before
    with ThreadPoolExecutor() as pool, pytest.raises(SystemExit, match=r"must end in \.onnx"):
        pool.submit(run, "export", "a.pth", os.devnull).result()
