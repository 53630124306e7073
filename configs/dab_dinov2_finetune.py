# A small DAB-Deformable-DETR on frozen features: DINOv2's tell what an object is, and those of
# DETR's ResNet tell where its edges are. It suits objects that no pretrained detector knows.
_base_ = "dab_detr_finetune.py"

plan_for_data = dict(
    recipe="dab_dinov2_finetune",
    small_object_side=24,
    min_pixels=448 * 336,
    max_pixels_on_cpu=640 * 480,
    echoes_on_cpu=3,
    minutes=13.5,
    epochs=40,
    min_steps=1000,
)

resnet = dict(
    type="dab_mm.ResNet",
    depth=50,
    num_stages=3,
    strides=(1, 2, 2),
    dilations=(1, 1, 1),
    out_indices=(1, 2),
    init_cfg=dict(type="Pretrained", checkpoint="hf://facebook/detr-resnet-50"),
)
dinov2 = dict(
    type="dab_mm.DINOv2",
    init_cfg=dict(type="dab_mm.PretrainedBackbone", checkpoint="hf://facebook/dinov2-small"),
)
model = dict(
    anchors_from_encoder="dense",
    backbone=dict(_delete_=True, type="dab_mm.FrozenBackbones", backbones=[resnet, dinov2]),
    neck=dict(
        _delete_=True,
        type="dab_mm.TopDownNeck",
        in_channels=[512, 1024 + 4 * 384],
        out_channels=128,
    ),
    encoder=dict(first_level=1),
    bbox_head=dict(matches_per_box=3),
    test_cfg=dict(nms_iou=0.55),
)
del resnet, dinov2

resize = dict(type="Resize", scale=(640, 480), keep_ratio=True, interpolation="area")
train_pipeline = [
    dict(
        type="dab_mm.Cached",
        transforms=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations", with_bbox=True),
            resize,
        ],
    ),
    dict(type="RandomFlip", prob=0.5),
    dict(resize, type="RandomResize", ratio_range=(0.8, 1.25), interpolation="bilinear"),
    dict(type="dab_mm.RandomWindow", side=384),
    dict(type="FilterAnnotations", min_gt_bbox_wh=(3, 3), keep_empty=False),
    dict(type="PackDetInputs"),
]
test_pipeline = _base_.test_pipeline
test_pipeline[1] = resize
del resize

train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(_delete_=True, type="OptimWrapper", clip_grad=dict(max_norm=0.1))
optim_wrapper["optimizer"] = dict(type="AdamW", lr=5e-4, weight_decay=0.05, foreach=True)
custom_hooks = [
    dict(type="EMAHook", ema_type="ExpMomentumEMA", momentum=0.02, gamma=100, interval=4),
    dict(type="dab_mm.BestCheckpointHook"),
]
