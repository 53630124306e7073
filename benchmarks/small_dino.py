# The peer of dab_detr_finetune: a small stock DINO, from the same backbone, at the same size.
#     python tools/train.py benchmarks/small_dino.py --data DIR
_base_ = ["../configs/_base_/plugin.py", "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py"]

layers = dict(layer_cfg=dict(ffn_cfg=dict(feedforward_channels=1024)))
model = dict(
    num_queries=100,
    backbone=dict(
        init_cfg=dict(type="dab_mm.PretrainedBackbone", checkpoint="hf://facebook/detr-resnet-50")
    ),
    encoder=dict(num_layers=2, **layers),
    decoder=dict(num_layers=3, **layers),
    test_cfg=dict(max_per_img=100),
)
del layers

test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = (320, 240)
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="Resize", scale=(320, 240), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
in_process = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline), **in_process)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline), **in_process)
del in_process

optim_wrapper = dict(optimizer=dict(lr=2e-4))
train_cfg = dict(max_epochs=6, val_interval=6)
param_scheduler = [dict(type="MultiStepLR", milestones=[5], gamma=0.1)]
