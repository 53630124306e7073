"""TransCenter R50 beside the same network of stock parts, with the same random weights.

Peaks are then spread all over the frame. Only ours also runs a tracker, and the two box losses.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, cycle
from typing import Any

from harness import OURS, Outputs, Row, Steps

# isort: split
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.structures import InstanceData
from operators import FRAME
from stock_transcenter import StockTransCenter
from torch import Tensor, nn

from dab_mm.config_files import read_config
from dab_mm.inference.centres import STRIDE
from dab_mm.ops.prepared import inference_with
from dab_mm.tracking.displacement_targets import Noise, backward_targets
from dab_mm.tracking.targets import detection_targets

TRAINED_SIZE = (320, 512)  # at full size, a stock step takes minutes
NO_NOISE = Noise(0, 0, 0)


def rows() -> Iterator[Row]:
    for peaks, precision in ((50, "fp32"), (300, "fp32"), (50, "bf16")):
        half = precision == "bf16"
        compared = 1 if half else 3  # in bfloat16, nearly equal peaks change places
        yield Row(
            f"TransCenter frame, 640x1088, {peaks} peaks{', bfloat16' * half}",
            {
                OURS: partial(our_frames, peaks, precision, compared),
                "stock parts": partial(stock_frames, peaks, compared),
            },
            steps=3,
            tolerance=5e-2 if half else 1e-4,
            floor=torch.bfloat16 if half else torch.float32,
        )
    contenders = {OURS: our_training, "stock parts": stock_training}
    yield Row("TransCenter training, 1 x 320x512", contenders, 1, 1, floor=torch.float32)


def our_model(config: str = "transcenter_r50_mot17", **settings: Any) -> nn.Module:
    model = MODELS.build({**read_config(config).model, **settings}).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("offset.weight", "offsets.weight", "attention_weights.weight")):
            parameter.data.normal_(std=parameter[0].numel() ** -0.5)
    model.bbox_head.heatmap.output.weight.data *= 100  # a flat heatmap has ties for peaks
    return model


def stock_model() -> nn.Module:
    weights, model = our_model().state_dict(), StockTransCenter().eval()
    model.load_state_dict(weights)
    return model


def two_frames(size: tuple[int, int]) -> Tensor:
    return torch.randn(2, 1, 3, *size, generator=torch.Generator().manual_seed(0))


def frame_outputs(heatmap: Tensor, earlier: Tensor) -> list[Tensor]:
    """The best cells' scores, the `heatmap`, and the best peak's `earlier` [N, 2] position.

    The other peaks are not compared, because rounding decides them where two cells tie.
    """
    return [heatmap.flatten().topk(len(earlier)).values, heatmap, earlier[0]]


def our_frames(peaks: int, precision: str, compared: int, device: str = "cpu") -> Steps:
    model = our_model(precision=precision, test_cfg=dict(score_thr=0.0, max_per_img=peaks))

    @inference_with({})  # as in `Tracker`
    def step(image: Tensor) -> Outputs:
        sample = DetDataSample(metainfo=dict(img_shape=FRAME, scale_factor=(1.0, 1.0)))
        model.predict(image[None], [TrackDataSample(video_data_samples=[sample])])
        found = sample.pred_instances
        earlier = (found.bboxes[:, :2] + found.bboxes[:, 2:]) / 2 + found.displacements
        return frame_outputs(sample.heatmap, earlier / STRIDE)[:compared]

    model.to(device)
    return (partial(step, image) for image in cycle(two_frames(FRAME).to(device)))


def stock_frames(peaks: int, compared: int, device: str = "cpu") -> Steps:
    model = stock_model().to(device)

    @torch.no_grad()
    def step(image: Tensor) -> Outputs:
        maps = model(image, image.new_zeros(1, 1, FRAME[0] // STRIDE, FRAME[1] // STRIDE))
        heatmap = maps["heatmap"].sigmoid()
        is_peak = heatmap == torch.max_pool2d(heatmap, 3, 1, 1)
        best = (heatmap * is_peak).flatten().topk(peaks).indices
        cells = torch.stack([best % heatmap.shape[3], best // heatmap.shape[3]], 1)
        earlier = cells + maps["displacement"].flatten(2)[0, :, best].T
        return frame_outputs(heatmap[0, 0], earlier)[:compared]

    return (partial(step, image) for image in cycle(two_frames(FRAME).to(device)))


def _training(model: nn.Module, losses: Callable[[Tensor, DetDataSample], dict]) -> Steps:
    """The first step, which is not timed, is without dropout, so that it can be compared."""
    corners = torch.rand(20, 2, 2, generator=torch.Generator().manual_seed(0)).sort(1).values
    frame = DetDataSample(metainfo=dict(img_shape=TRAINED_SIZE))
    frame.gt_instances = InstanceData(
        bboxes=(corners * torch.tensor(TRAINED_SIZE[::-1])).flatten(1),
        labels=torch.zeros(20, dtype=torch.long),
        instances_ids=torch.arange(20),
    )

    def step(pair: Tensor, compare: bool) -> Outputs:
        found = losses(pair, frame)
        sum(found.values()).backward()
        if not compare:
            return None
        compared = [found[f"loss_{name}"] for name in ("heatmap", "size", "displacement")]
        return [*compared, model.bbox_head.heatmap.output.bias.grad]

    for number in count():
        model.zero_grad()
        model.train()
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.train(number > 0)
        yield partial(step, two_frames(TRAINED_SIZE), number == 0)


def our_training() -> Steps:
    model = our_model(train_cfg=dict(noise=NO_NOISE._asdict()))

    def losses(pair: Tensor, frame: DetDataSample) -> dict:
        return model.loss(pair.transpose(0, 1), [TrackDataSample(video_data_samples=[frame] * 2)])

    return _training(model, losses)


def stock_training() -> Steps:
    model, size = stock_model(), (TRAINED_SIZE[0] // STRIDE, TRAINED_SIZE[1] // STRIDE)

    def losses(pair: Tensor, frame: DetDataSample) -> dict:
        backwards = backward_targets([frame], [frame], size, 300, NO_NOISE)
        return model.loss(*pair, detection_targets([frame], size, 1, 300), backwards)

    return _training(model, losses)
