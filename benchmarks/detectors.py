"""The detectors beside MMDetection's, transformers', ONNX Runtime and OpenVINO, with equal weights.

Inference goes from pixels to scored boxes, and a training step is forward, loss and backward.
Unless a row says so, dropout and DINO's noise are off, so that losses can be compared.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from harness import OURS, Outputs, Row, Steps, in_own_process

# isort: split
import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from mmengine.hub import get_config
from mmengine.structures import InstanceData
from torch import Tensor

from dab_mm import load_model
from dab_mm.cli import main
from dab_mm.compat.telemetry import import_without_telemetry
from dab_mm.config_files import read_config
from dab_mm.data.config_parts import dicts_in
from dab_mm.layers.tokens import padding_mask
from dab_mm.ops.prepared import WeightCache, inference_with

DAB, DEFORMABLE = "DAB-DETR", "DAB-Deformable-DETR"
DEFORMABLE_DETR, TWO_STAGE = "Deformable DETR", "Two-stage Deformable DETR"
WITH_REFINEMENT, DINO = "Refining Deformable DETR", "DINO"
STOCK_CONFIGS = {
    DAB: "mmdet::dab_detr/dab-detr_r50_8xb2-50e_coco.py",
    "Conditional DETR": "mmdet::conditional_detr/conditional-detr_r50_8xb2-50e_coco.py",
    "DETR": "mmdet::detr/detr_r50_8xb2-150e_coco.py",
    DEFORMABLE: "mmdet::deformable_detr/deformable-detr-refine_r50_16xb2-50e_coco.py",
    DEFORMABLE_DETR: "mmdet::deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
    WITH_REFINEMENT: "mmdet::deformable_detr/deformable-detr-refine_r50_16xb2-50e_coco.py",
    TWO_STAGE: "mmdet::deformable_detr/deformable-detr-refine-twostage_r50_16xb2-50e_coco.py",
    DINO: "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py",
}
IN_TRANSFORMERS = {DAB: "dab-detr", "Conditional DETR": "conditional_detr", "DETR": "detr"}
OPENVINO_SIZES = (800, 1216), (240, 320)
COMPARED = 100  # of an image's best scores


class Case(NamedTuple):
    model: str
    training: bool
    batch_size: int
    size: tuple[int, int]
    varied: bool = False  # each image's sides differ from `size` by up to a fifth
    bfloat16: bool = False
    device: str = "cpu"
    dropout: bool = False

    @property
    def name(self) -> str:
        size = f"{self.batch_size} x {'about ' * self.varied}{self.size[0]}x{self.size[1]}"
        work = "training" if self.training else "inference"
        extras = ", bfloat16" * self.bfloat16 + ", its config's dropout" * self.dropout
        return f"{self.model} {work}, {size}{extras}"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.bfloat16)


INFERENCE, TRAINING = (False, 1, (800, 1216)), (True, 2, (608, 800))
CASES = [
    Case(DAB, *INFERENCE),
    Case(DAB, *INFERENCE, bfloat16=True),
    Case(DAB, False, 1, (800, 1066), varied=True),
    Case(DAB, False, 1, (240, 320)),
    Case(DAB, False, 1, (240, 320), bfloat16=True),
    Case(DAB, False, 8, (400, 540), varied=True),
    Case(DAB, *TRAINING),
    Case(DAB, *TRAINING, bfloat16=True),
    Case(DAB, *TRAINING, varied=True),
    Case(DAB, True, 8, (240, 320)),
    *(Case(model, *work) for model in list(STOCK_CONFIGS)[1:] for work in (INFERENCE, TRAINING)),
    Case("Conditional DETR", *TRAINING, dropout=True),
    Case(DEFORMABLE, *INFERENCE, bfloat16=True),
    Case(DEFORMABLE, False, 8, (240, 320), varied=True),
]


def rows(folder: Path, cases: list[Case] = CASES) -> Iterator[Row]:
    for case in cases:
        peers = {"stock": stock}
        if case.model in IN_TRANSFORMERS and not case.dropout:
            peers["transformers"] = in_transformers
        if case == CASES[0]:
            peers["ONNX Runtime"] = in_onnx_runtime
        if case[:3] == (DAB, False, 1) and case.size in OPENVINO_SIZES and not case.varied:
            peers["OpenVINO"] = in_openvino
        has_floor = case.device == "cpu" and not case.varied
        is_slow = case.model not in IN_TRANSFORMERS  # stock's deformable attention is
        yield Row(
            case.name,
            {name: partial(steps, case, folder) for name, steps in {OURS: ours, **peers}.items()},
            steps=3 if is_slow or case.training or case.batch_size > 1 else 7,
            warm_up=1 if is_slow or case.training or case.batch_size > 1 else 2,
            tolerance=5e-2 if case.bfloat16 else 1e-4,
            floor=(torch.bfloat16 if case.bfloat16 else torch.float32) if has_floor else None,
        )


def checkpoint(model: str, folder: Path) -> Path:
    """A folder with ``model.pth``, of random weights in MMDetection's form.

    For a model that is timed in transformers, it is a Hugging Face folder too.
    """
    if not (folder / model).exists():
        write = _write_checkpoint if model in IN_TRANSFORMERS else _write_stock_checkpoint
        in_own_process(write, model, folder / model)
    return folder / model


def exported(model: str, folder: Path) -> Path:
    """That checkpoint, as ``dab-mm export`` writes it."""
    if not (path := folder / f"{model}.onnx").exists():
        in_own_process(main, ["export", str(checkpoint(model, folder)), str(path)])
    return path


def _write_checkpoint(model: str, folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForObjectDetection

    config = AutoConfig.for_model(IN_TRANSFORMERS[model], num_labels=80, dropout=0.0)
    network = AutoModelForObjectDetection.from_config(config)
    for name, tensor in network.state_dict().items():
        if name.endswith("running_var"):  # or the activations would double in each block
            tensor.fill_(2)
    network.save_pretrained(folder)
    converted = load_model(folder, device="cpu")
    meta = dict(dataset_meta=converted.dataset_meta)
    torch.save(dict(state_dict=converted.state_dict(), meta=meta), folder / "model.pth")


def _write_stock_checkpoint(model: str, folder: Path) -> None:
    config = get_config(STOCK_CONFIGS[model]).model
    config.backbone.init_cfg = None
    weights = MODELS.build(config).state_dict()
    for name, tensor in weights.items():
        if name.endswith("running_var"):
            tensor.fill_(2)
        elif "cls_branches" in name and name.endswith("bias"):  # or the box losses would not count
            tensor.fill_(-4.6)
        elif name == "level_embed":  # which is uninitialised
            tensor.normal_()
        elif name.endswith(("sampling_offsets.weight", "attention_weights.weight")):
            tensor.normal_(std=0.02)  # at zero, every query would sample in one pattern
        elif name == "query_embedding.weight" and model == DINO:
            # Rounding may swap two proposals of nearly equal score. Then that changes nothing.
            tensor[1:] = tensor[0]
    folder.mkdir(parents=True)
    torch.save(dict(state_dict=weights), folder / "model.pth")


def draw_batch(case: Case, step: int) -> dict:
    random = np.random.default_rng(step)
    images, samples = [], []
    for _ in range(case.batch_size):
        factors = random.uniform(0.8, 1.2, 2) if case.varied else np.ones(2)
        height, width = (factors * case.size).astype(int).tolist()
        images.append(torch.from_numpy(random.integers(0, 256, (3, height, width), np.uint8)))
        corners = np.sort(random.uniform(size=(8, 2, 2)), 1) * (width, height)
        sample = DetDataSample(metainfo=dict(img_shape=(height, width), scale_factor=(1.0, 1.0)))
        sample.gt_instances = InstanceData(
            bboxes=torch.from_numpy(corners).flatten(1).float(),
            labels=torch.from_numpy(random.integers(0, 80, 8)),
        )
        samples.append(sample)
    return dict(inputs=images, data_samples=samples)


def _steps(
    case: Case, model: torch.nn.Module, forward: Callable[[dict], Tensor], compare: bool
) -> Steps:
    """`forward` gives the loss, or the best scores."""

    weights: WeightCache = {}  # as `Detector` keeps them. Other implementations don't use it.

    def step(batch: dict) -> Outputs:
        with torch.enable_grad() if case.training else inference_with(weights), case.autocast():
            result = forward(batch)
        if case.training:
            result.backward()
        return [result] if compare else None

    model.to(case.device).train(case.training)
    for number in count():
        model.zero_grad()
        yield partial(step, draw_batch(case, number))


def _built(config: Any, case: Case, folder: Path) -> Any:
    if case.model not in IN_TRANSFORMERS and not case.dropout:  # mmcv's default is 0.1
        config.encoder.layer_cfg.self_attn_cfg.dropout = 0.0
        config.decoder.layer_cfg.cross_attn_cfg.dropout = 0.0
    for part in () if case.dropout else dicts_in(config):
        part.update(dict.fromkeys(part.keys() & {"dropout", "attn_drop", "ffn_drop"}, 0.0))
    if case.model == DINO:  # the same work, but losses that don't depend on the random draws
        config.dn_cfg.update(label_noise_scale=1e-9, box_noise_scale=1e-9)
    model = MODELS.build(config)
    if case.model != DEFORMABLE:
        weights = torch.load(checkpoint(case.model, folder) / "model.pth", weights_only=True)
        model.load_state_dict(weights["state_dict"])
    return model


def _in_mmdetection(config: Any, case: Case, folder: Path) -> Steps:
    model = _built(config, case, folder)

    def forward(batch: dict) -> Tensor:
        if case.training:
            losses = model(**model.data_preprocessor(batch, training=True), mode="loss")
            return model.parse_losses(losses)[0]
        return torch.stack([s.pred_instances.scores[:COMPARED] for s in model.test_step(batch)])

    return _steps(case, model, forward, compare=case.model != DEFORMABLE and not case.dropout)


def ours(case: Case, folder: Path) -> Steps:
    if case.model == DEFORMABLE:
        return _in_mmdetection(read_config("dab_deformable_detr_r50").model, case, folder)
    config = get_config(STOCK_CONFIGS[case.model]).model
    config.type = f"dab_mm.{config.type.removeprefix('mmdet.')}"
    return _in_mmdetection(config, case, folder)


def stock(case: Case, folder: Path) -> Steps:
    config = get_config(STOCK_CONFIGS[case.model]).model
    if case.model == DEFORMABLE:  # another model, made the same size
        for part in (config.encoder, config.decoder):
            part.layer_cfg.ffn_cfg.feedforward_channels = 2048
    return _in_mmdetection(config, case, folder)


def _preprocessor(case: Case) -> torch.nn.Module:
    return MODELS.build(get_config(STOCK_CONFIGS[case.model]).model.data_preprocessor).to(
        case.device
    )


def _best_scores(logits: Tensor) -> Tensor:
    if logits.shape[2] == 80:
        return logits.float().sigmoid().flatten(1).topk(COMPARED).values
    return logits.float().softmax(-1)[..., :-1].amax(-1).topk(COMPARED).values


def in_transformers(case: Case, folder: Path) -> Steps:
    """Its loss is normalised in another way, so only its scores are compared."""
    from transformers import AutoModelForObjectDetection

    source, preprocess = checkpoint(case.model, folder), _preprocessor(case)
    model = AutoModelForObjectDetection.from_pretrained(source, auxiliary_loss=case.training)

    def forward(batch: dict) -> Tensor:
        images, samples = preprocess(batch).values()
        padding = padding_mask(images, samples)
        mask = None if padding is None else (~padding).long()
        if not case.training:
            return _best_scores(model(images, mask).logits)
        labels = [
            dict(
                class_labels=sample.gt_instances.labels,
                boxes=bbox_xyxy_to_cxcywh(sample.gt_instances.bboxes)
                / images.new_tensor(sample.img_shape[::-1] * 2),
            )
            for sample in samples
        ]
        return model(images, mask, labels=labels).loss

    return _steps(case, model, forward, compare=not case.training)


def _export_stock(case: Case, folder: Path, out: Path) -> None:
    model = _built(get_config(STOCK_CONFIGS[case.model]).model, case, folder).eval()
    images, samples = model.data_preprocessor(draw_batch(case, 0)).values()
    model.forward = lambda images: [x[-1] for x in model._forward(images, samples)]
    torch.onnx.export(model, (images,), out, input_names=["images"], dynamo=False)


def in_onnx_runtime(case: Case, folder: Path) -> Steps:
    """The stock model, exported for this one size."""
    onnxruntime = import_without_telemetry("onnxruntime")
    in_own_process(_export_stock, case, folder, folder / "stock.onnx")
    options, preprocess = onnxruntime.SessionOptions(), _preprocessor(case)
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "stock.onnx", options)

    def forward(batch: dict) -> Tensor:
        logits, _ = session.run(None, dict(images=preprocess(batch)["inputs"].numpy()))
        return _best_scores(torch.from_numpy(logits))

    return _steps(case, preprocess, forward, compare=True)


def in_openvino(case: Case, folder: Path) -> Steps:
    """Our export, which it runs faster than the stock model's, compiled for this one size."""
    core, preprocess = import_without_telemetry("openvino").Core(), _preprocessor(case)
    model, padding = core.read_model(exported(case.model, folder)), np.zeros((1, *case.size), bool)
    model.reshape(dict(images=[1, 3, *case.size], padding=padding.shape))
    settings = dict(
        INFERENCE_PRECISION_HINT="bf16" if case.bfloat16 else "f32",
        INFERENCE_NUM_THREADS=torch.get_num_threads(),
    )
    network = core.compile_model(model, "CPU", settings)

    def forward(batch: dict) -> Tensor:
        outputs = network(dict(images=preprocess(batch)["inputs"].numpy(), padding=padding))
        return _best_scores(torch.from_numpy(outputs["logits"]))

    return _steps(case, preprocess, forward, compare=True)
