# A small DAB-Deformable-DETR that learns a few hundred images in minutes, on a CPU too.
_base_ = "dab_deformable_detr_r50.py"

# With --data, the image size, the batch and the steps below give way to ones that suit the data,
# unless you set them.
plan_for_data = dict(
    recipe="dab_detr_finetune",
    small_object_side=16,
    min_pixels=320 * 240,
    max_pixels_on_cpu=448 * 336,
    batch_size_on_gpu=8,
)

width = 128
attention = dict(embed_dims=width, num_heads=4)
deformable = dict(attention, num_levels=3)
ffn = dict(embed_dims=width, feedforward_channels=4 * width)

model = dict(
    num_queries=100,
    anchors_from_encoder=True,
    denoising=dict(type="dab_mm.DenoisingQueries", max_queries=100),
    backbone=dict(
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        frozen_stages=2,
        init_cfg=dict(checkpoint="hf://facebook/detr-resnet-50"),
    ),
    neck=dict(
        in_channels=[512, 1024], out_channels=width, num_outs=3, norm_cfg=dict(num_groups=16)
    ),
    positional_encoding=dict(num_feats=width // 2, temperature=20),
    encoder=dict(num_layers=1, layer_cfg=dict(self_attn_cfg=deformable, ffn_cfg=ffn)),
    decoder=dict(
        num_layers=3,
        look_ahead=True,
        layer_cfg=dict(self_attn_cfg=attention, cross_attn_cfg=deformable, ffn_cfg=ffn),
    ),
    bbox_head=dict(
        embed_dims=width,
        loss_cls=dict(_delete_=True, type="QualityFocalLoss", beta=2.0, loss_weight=3.0),
    ),
    test_cfg=dict(max_per_img=100, nms_iou=0.7),  # so short a training leaves some duplicates
)
del width, attention, deformable, ffn

resized = dict(
    type="dab_mm.Cached",
    transforms=[
        dict(type="LoadImageFromFile"),
        dict(type="LoadAnnotations", with_bbox=True),
        dict(type="Resize", scale=(320, 240), keep_ratio=True, interpolation="area"),
    ],
)
train_pipeline = [
    resized,
    dict(type="RandomFlip", prob=0.5),
    dict(
        type="RandomAffine",
        scaling_ratio_range=(0.9, 1.15),
        max_translate_ratio=0.05,
        max_rotate_degree=0,
        max_shear_degree=0,
    ),
    dict(type="FilterAnnotations", min_gt_bbox_wh=(3, 3), keep_empty=False),
    dict(type="PackDetInputs"),
]
del resized
test_pipeline = _base_.test_pipeline
test_pipeline[1].update(scale=(320, 240), interpolation="area")

train_dataloader = dict(
    batch_size=2,
    num_workers=0,
    sampler=dict(type="InfiniteSampler"),
    dataset=dict(pipeline=train_pipeline),
)
val_dataloader = dict(num_workers=0, dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(
    optimizer=dict(lr=5e-4, foreach=True),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.4))),
)
auto_scale_lr = dict(base_batch_size=2)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=1100, val_interval=275)
param_scheduler = [
    dict(type="LinearLR", by_epoch=False, start_factor=0.05, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False, eta_min_ratio=0.02),
]
default_hooks = dict(
    logger=dict(log_metric_by_epoch=False),
    checkpoint=dict(by_epoch=False, interval=275, max_keep_ckpts=2),
)
custom_hooks = [dict(type="EMAHook", momentum=0.01), dict(type="dab_mm.BestCheckpointHook")]
log_processor = dict(by_epoch=False)
