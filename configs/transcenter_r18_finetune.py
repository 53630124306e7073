# A small TransCenter of the first version, for one's own video. It trains on two CPU cores.
_base_ = "transcenter_r50_mot17.py"

width = 64
attention = dict(embed_dims=width, num_heads=2, dropout=0.0)
ffn = dict(embed_dims=width, feedforward_channels=4 * width, ffn_drop=0.0)

model = dict(
    backbone=dict(
        depth=18, frozen_stages=1, init_cfg=dict(checkpoint="hf://timm/resnet18.a1_in1k")
    ),
    neck=dict(in_channels=[128, 256, 512], out_channels=width, norm_cfg=dict(num_groups=8)),
    positional_encoding=dict(num_feats=width // 2),
    encoder=dict(num_layers=1, layer_cfg=dict(self_attn_cfg=attention, ffn_cfg=ffn)),
    detection_queries=dict(hidden_dims=2 * width, dropout=0.0),
    tracking_queries=dict(dropout=0.0),
    decoder=dict(
        num_layers=1, with_cp=False, layer_cfg=dict(cross_attn_cfg=attention, ffn_cfg=ffn)
    ),
    fusion=dict(out_channels=32),
    bbox_head=dict(hidden_channels=64, loss_weights=dict(giou=2.0)),
    tracker=dict(_delete_=True, type="dab_mm.TransCenterTracker", score_thr=0.3, birth_thr=0.4),
)
del width, attention, ffn

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[0].transforms[-2].prob = 0.0  # no blur
train_pipeline[0].transforms[-1].update(scale=(512, 384), interpolation="area")
test_pipeline[0].transforms[-1].update(scale=(512, 384), interpolation="area")
train_dataloader = dict(
    num_workers=1, sampler=dict(type="InfiniteSampler"), dataset=dict(pipeline=train_pipeline)
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=1e-3, foreach=True),
    clip_grad=dict(max_norm=10.0),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.2))),
)
auto_scale_lr = dict(base_batch_size=2)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=1000, val_interval=10**9)
param_scheduler = [
    dict(type="LinearLR", by_epoch=False, start_factor=0.05, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False, eta_min_ratio=0.02),
]
default_hooks = dict(
    logger=dict(log_metric_by_epoch=False),
    checkpoint=dict(by_epoch=False, interval=250, max_keep_ckpts=2),
)
custom_hooks = [dict(type="dab_mm.BestCheckpointHook", metric="motchallenge-metric/HOTA")]
log_processor = dict(by_epoch=False)
