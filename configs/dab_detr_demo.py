# A small DAB-DETR that learns the demo's 96-pixel shapes from scratch, in minutes on a CPU.
_base_ = "dab_detr_r50.py"

width = 64
attention = dict(embed_dims=width, num_heads=4)
ffn = dict(embed_dims=width, feedforward_channels=256)

model = dict(
    num_queries=20,
    backbone=dict(
        depth=18,
        base_channels=16,
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(1,),
        frozen_stages=-1,
        norm_cfg=dict(requires_grad=True),
        norm_eval=False,
        init_cfg=None,
    ),
    neck=dict(in_channels=[32], out_channels=width),
    positional_encoding=dict(num_feats=width // 2),
    encoder=dict(num_layers=1, layer_cfg=dict(self_attn_cfg=attention, ffn_cfg=ffn)),
    decoder=dict(
        num_layers=2, layer_cfg=dict(self_attn_cfg=attention, cross_attn_cfg=attention, ffn_cfg=ffn)
    ),
    bbox_head=dict(num_classes=3, embed_dims=width),
    test_cfg=dict(max_per_img=20),
)
del width, attention, ffn

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = (96, 96)

train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type="InfiniteSampler"),
    batch_sampler=None,
    dataset=dict(pipeline=train_pipeline),
)
val_dataloader = dict(batch_size=20, num_workers=0, dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=1e-3, foreach=True), paramwise_cfg=None)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=5000, val_interval=1000)
param_scheduler = [
    dict(type="LinearLR", by_epoch=False, start_factor=0.01, end=100),
    dict(type="CosineAnnealingLR", by_epoch=False, eta_min_ratio=0.02),
]
default_hooks = dict(
    logger=dict(interval=250, log_metric_by_epoch=False),
    checkpoint=dict(by_epoch=False, interval=-1, filename_tmpl="model.pth"),
)
log_processor = dict(by_epoch=False)
randomness = dict(seed=0)
