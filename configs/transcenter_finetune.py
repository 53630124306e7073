# A small TransCenter-Lite on a ResNet-18, for one's own video. It trains on two CPU cores.
_base_ = "transcenter_lite_mot17.py"

width = 48
model = dict(
    backbone=dict(
        _delete_=True,
        type="dab_mm.ResNet",
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(0, 1, 2),
        frozen_stages=1,
        norm_cfg=dict(type="BN", requires_grad=False),
        init_cfg=dict(type="Pretrained", checkpoint="hf://timm/resnet18.a1_in1k"),
    ),
    neck=dict(
        in_channels=[64, 128, 256], out_channels=width, num_outs=4, norm_cfg=dict(num_groups=8)
    ),
    fusion=dict(out_channels=32),
    bbox_head=dict(
        hidden_channels=64,
        act_cfg=None,
        box_radius=1,
        # Only the sum of the two offsets matters, and the losses on the box train that.
        loss_weights=dict(heatmap=2.0, giou=5.0, subcell_offset=0.0, box_offset=0.0),
    ),
    tracking_queries=dict(hidden_dims=2 * width, dropout=0.0),
    decoder=dict(
        num_layers=2,
        layer_cfg=dict(
            cross_attn_cfg=dict(embed_dims=width, num_heads=3, num_levels=3, dropout=0.0),
            ffn_cfg=dict(embed_dims=width, feedforward_channels=2 * width, ffn_drop=0.0),
        ),
    ),
    displacement_head=dict(hidden_dims=64),
    tracker=dict(_delete_=True, type="dab_mm.TransCenterTracker", score_thr=0.25, birth_thr=0.35),
    # The fused features are trained to be alike at every centre, and would mix objects up.
    test_cfg=dict(embeddings_from_backbone=True),
)
del width

letterbox = dict(type="dab_mm.Letterbox", scale=(512, 384), interpolation="area", centred=True)
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
# One video shows few sizes and colours, so both are varied widely.
train_pipeline[0].transforms[-4:] = [
    dict(type="dab_mm.RandomColor", prob=0.8),
    dict(letterbox, zoom=0.45, shift=0.1),
]
test_pipeline[0].transforms[-1] = dict(letterbox)
del letterbox
train_dataloader = dict(
    batch_size=2,
    num_workers=1,
    sampler=dict(type="InfiniteSampler"),
    dataset=dict(pipeline=train_pipeline),
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(
    optimizer=dict(lr=1e-3, foreach=True),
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
