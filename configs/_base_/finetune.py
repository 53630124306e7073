# How `dab-mm train CHECKPOINT` trains a detector. The model, its test pipeline and its image size
# are the checkpoint's, and the data and the time allowed decide the steps and the learning rate.
_base_ = ["coco.py", "runtime.py"]

plan_for_data = dict(recipe="_base_/finetune", minutes=13.5, epochs=12, min_steps=300)

resize = dict(type="Resize", scale=(1333, 800), keep_ratio=True)
crop = dict(
    type="RandomCrop", crop_type="relative_range", crop_size=(0.7, 0.7), allow_negative_crop=True
)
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
    dict(type="RandomApply", transforms=[crop], prob=0.5),
    dict(resize, type="RandomResize", ratio_range=(0.7, 1.0)),
    dict(type="FilterAnnotations", min_gt_bbox_wh=(3, 3), keep_empty=False),
    dict(type="PackDetInputs"),
]
del resize, crop
train_dataloader = dict(
    num_workers=0, sampler=dict(type="InfiniteSampler"), dataset=dict(pipeline=train_pipeline)
)
val_dataloader = dict(num_workers=0)
test_dataloader = val_dataloader

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=2e-5, weight_decay=1e-4, foreach=True),
    clip_grad=dict(max_norm=0.1),
    paramwise_cfg=dict(
        custom_keys=dict(
            backbone=dict(lr_mult=0.1), fc_cls=dict(lr_mult=5), cls_branches=dict(lr_mult=5)
        )
    ),
)
auto_scale_lr = dict(enable=False, base_batch_size=2)
train_cfg = dict(type="IterBasedTrainLoop", max_iters=1000, val_interval=250)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
param_scheduler = [
    dict(type="LinearLR", by_epoch=False, start_factor=0.05, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False, eta_min_ratio=0.02),
]
default_hooks = dict(
    logger=dict(log_metric_by_epoch=False),
    checkpoint=dict(by_epoch=False, interval=250, max_keep_ckpts=2),
)
custom_hooks = [
    dict(type="EMAHook", ema_type="ExpMomentumEMA", momentum=0.02, gamma=100, interval=4),
    dict(type="dab_mm.BestCheckpointHook"),
]
log_processor = dict(by_epoch=False)
