"""A resumed run ends as an uninterrupted one, and applies or refuses each changed setting."""

import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import fine_tuning, saved
from mmengine.fileio import LocalBackend
from torch.testing import assert_close

from dab_mm.cli import main
from dab_mm.data.coco_dataset import CocoDataset
from dab_mm.data.shapes import write_shapes
from dab_mm.evaluation.coco_metric import CocoMetric
from dab_mm.training.loop import ResumableLoop
from dab_mm.training.runner import Runner

FORK = multiprocessing.get_context("fork")
DETECTOR = "dab_detr_finetune"
SCORES = {3: 0.2, 6: 0.6, 9: 0.3, 12: 0.4}


@pytest.fixture
def known_scores(monkeypatch):
    """So brief a training would score 0 throughout. These also depend on the weights scored."""
    call_hook = Runner.call_hook

    def with_scores(runner, event, **arguments):
        if event == "after_val_epoch":
            weights = sum(weight.abs().sum().item() for weight in runner.model.parameters())
            score = SCORES.get(runner.iter, 0.1) + weights % 0.01
            arguments["metrics"] |= {"coco/bbox_mAP": score, "motchallenge-metric/HOTA": score}
        call_hook(runner, event, **arguments)

    monkeypatch.setattr(Runner, "call_hook", with_scores)
    # The scorer's threads don't survive a fork.
    monkeypatch.setattr(CocoMetric, "compute_metrics", lambda *_: {})


def run_until(moment, command):
    """Die at a moment: a hook's event, half a checkpoint, or a rename, at that step or later."""
    torch.set_num_threads(1)
    patch, step = pytest.MonkeyPatch(), [0]
    call_hook, put, replace = Runner.call_hook, LocalBackend.put, Path.replace

    def reach(event):
        if moment and event == moment[1] and step[0] >= moment[0]:
            os.killpg(0, signal.SIGKILL)

    def watched_hook(runner, event, **arguments):
        step[0] = max(step[0], runner.iter + event.endswith("train_iter"))
        reach(event)
        call_hook(runner, event, **arguments)
        reach(f"{event} done")

    def watched_put(backend, data, path):
        put(backend, data[: len(data) // 2], path)
        reach("half saved")
        put(backend, data, path)

    def watched_replace(draft, path):
        kind = "checkpoint" if path.name.startswith("iter_") else path.name
        reach(f"{kind} drafted")
        replace(draft, path)
        reach(f"{kind} written")

    os.setpgid(0, 0)
    patch.setattr(Runner, "call_hook", watched_hook)
    patch.setattr(LocalBackend, "put", watched_put)
    patch.setattr(Path, "replace", watched_replace)
    main(command)


def exit_code(moment, command):
    (process := FORK.Process(target=run_until, args=(moment, command))).start()
    process.join(60)
    process.kill()
    return process.exitcode


MOMENTS = [
    *((1, "after_train_iter"), (2, "half saved"), (2, "checkpoint written")),
    *((3, "before_val"), (3, "after_val_iter"), (3, "best.pth drafted"), (3, "best.pth written")),
    *((4, "last_checkpoint drafted"), (4, "last_checkpoint written"), (6, "after_val_iter")),
    *(
        (6, "best.pth written"),
        (6, "after_val_epoch done"),
        (6, "half saved"),
        (6, "after_val done"),
    ),
    *((9, "after_val done"), (12, "after_train_iter"), (12, "after_train_iter done")),
    *((12, "after_val_iter"), (12, "after_val done"), (12, "training.png drafted")),
]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [DETECTOR, "transcenter_finetune"])
def test_twenty_kills_change_nothing(recipe, request, known_scores, tmp_path):
    data = request.getfixturevalue("shapes" if recipe == DETECTOR else "moving_shapes")

    def command(name, *words):
        settings = "train_cfg.max_iters=12", "train_cfg.val_interval=3"
        return fine_tuning(recipe, data, tmp_path / name, "--resume", *settings, *words)

    main(command("imports", "train_cfg.max_iters=1"))  # so that each child has them
    workers = random.Random(0)
    for moment in MOMENTS:
        words = [f"train_dataloader.num_workers={workers.choice([0, 0, 1, 2])}"]
        assert exit_code(moment, command("killed", *words)) == -signal.SIGKILL, moment
        assert all(saved(path) for path in tmp_path.glob("killed/*.pth"))
    assert exit_code(None, command("killed")) == exit_code(None, command("whole")) == 0

    killed, whole = (saved(tmp_path / name / "iter_12.pth") for name in ("killed", "whole"))
    assert_close(killed["state_dict"], whole["state_dict"], atol=0, rtol=0)
    histories = [run["message_hub"]["runtime_info"] for run in (killed, whole)]
    assert [step for step, _ in histories[0]["scores"]] == list(SCORES)
    assert all(histories[0][name] == histories[1][name] for name in ("scores", "losses"))
    best, expected = (saved(tmp_path / name / "best.pth") for name in ("killed", "whole"))
    assert_close(best["state_dict"], expected["state_dict"], atol=0, rtol=0)
    assert best["meta"]["dab_mm"]["best"] == histories[1]["scores"][1]
    assert not list(tmp_path.glob("killed/.dab-mm-draft*"))


def test_the_best_stays_if_the_resumed_run_does_worse(shapes, known_scores, tmp_path, monkeypatch):
    """As on a GPU, where the steps since the last checkpoint don't repeat exactly."""
    settings = "train_cfg.val_interval=3", "default_hooks.checkpoint.interval=4"
    command = fine_tuning(DETECTOR, shapes, tmp_path, "train_cfg.max_iters=8", *settings)
    assert exit_code((7, "after_train_iter"), command) == -signal.SIGKILL
    best = (tmp_path / "best.pth").read_bytes()
    monkeypatch.setitem(SCORES, 6, 0.5)
    main([*command, "--resume"])
    assert (tmp_path / "best.pth").read_bytes() == best


def test_ctrl_c_after_a_validation_keeps_its_score(shapes, known_scores, tmp_path, capsys):
    def interrupt(loop, batch):
        if loop.iter == 6:
            raise KeyboardInterrupt
        run_iter(loop, batch)

    run_iter = ResumableLoop.run_iter
    settings = "train_cfg.val_interval=3", "train_cfg.max_iters=9"
    command = fine_tuning(DETECTOR, shapes, tmp_path, *settings)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(ResumableLoop, "run_iter", interrupt)
        main(command)
    assert "repeat the command with --resume" in capsys.readouterr().out
    main([*command, "--resume"])
    assert saved(tmp_path / "best.pth")["meta"]["dab_mm"]["best"][0] == 6


def test_resuming_reads_no_earlier_batch(shapes, tmp_path, monkeypatch):
    main(fine_tuning(DETECTOR, shapes, tmp_path))
    checkpoint = saved(tmp_path / "iter_4.pth")
    checkpoint["meta"]["iter"] = checkpoint["message_hub"]["runtime_info"]["iter"] = 1001
    torch.save(checkpoint, late := tmp_path / "late.pth")
    read, prepare = [], CocoDataset.prepare_data

    def counted(dataset, index):
        read.extend([] if dataset.test_mode else [index])
        return prepare(dataset, index)

    monkeypatch.setattr(CocoDataset, "prepare_data", counted)
    main(fine_tuning(DETECTOR, shapes, tmp_path, "--resume", late, "train_cfg.max_iters=1002"))
    assert len(read) == 2


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    main(fine_tuning(DETECTOR, shapes, folder := tmp_path_factory.mktemp("finished")))
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def rates(path):
    return [group["lr"] for group in saved(path)["optimizer"]["param_groups"]]


@pytest.mark.parametrize("change", [(), ("optim_wrapper.optimizer.lr=0.003",)])
def test_a_longer_run_has_the_rates_of_its_new_schedule(run, change, shapes, tmp_path, capsys):
    settings = "train_cfg.max_iters=8", *change
    main(fine_tuning(DETECTOR, shapes, run, "--resume", *settings))
    assert "train_cfg.max_iters was 4, and is now 8" in capsys.readouterr().out
    main(fine_tuning(DETECTOR, shapes, tmp_path / "new", *settings))
    assert rates(run / "iter_6.pth") == rates(tmp_path / "new/iter_6.pth")
    assert "max_iters=8" in (run / f"{DETECTOR}.py").read_text()


@pytest.mark.parametrize(
    "word, cause",
    [
        ("train_cfg.max_iters=3", "reached 4, and train_cfg.max_iters is 3"),
        ("--short-side=64", r"train_dataloader.dataset.pipeline.0.* was \(48, 48\)"),
        ("optim_wrapper.optimizer.type=SGD", "optimizer.type was 'AdamW'"),
        ("randomness.seed=7", "randomness.seed was 0"),
        ("optim_wrapper.paramwise_cfg=None", "has other parameters: optim_wrapper.paramwise_cfg"),
        ("model.num_queries=9", "content_embedding"),
    ],
)
def test_a_change_that_cannot_be_applied_is_refused_by_name(run, word, cause, shapes):
    before = {path: path.read_bytes() for path in run.glob("[!.]*") if path.is_file()}
    with pytest.raises(SystemExit, match=cause):
        main(fine_tuning(DETECTOR, shapes, run, "--resume", word))
    assert all(path.read_bytes() == contents for path, contents in before.items())


def test_data_may_move_but_scores_of_other_data_are_not_compared(run, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    main(fine_tuning(DETECTOR, data, run, "--resume", "train_cfg.max_iters=5"))
    write_shapes(data, "val", 4, seed=9)
    with pytest.raises(SystemExit, match="other validation data"):
        main(fine_tuning(DETECTOR, data, run, "--resume", "train_cfg.max_iters=6"))


def test_without_validation_the_best_has_the_averaged_weights(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data", ignore=shutil.ignore_patterns("val*"))
    main(fine_tuning(DETECTOR, data, tmp_path, "--val-share=0"))
    best, last = (saved(tmp_path / name)["state_dict"] for name in ("best.pth", "iter_4.pth"))
    assert_close(best, last, atol=0, rtol=0)
