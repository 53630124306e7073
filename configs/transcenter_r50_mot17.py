# TransCenter as released, in its last stage. Set `load_from` to a pre-training's result.
_base_ = "_base_/mot.py"

attention = dict(
    type="dab_mm.MultiScaleDeformableAttention",
    embed_dims=256,
    num_heads=8,
    num_levels=4,
    num_points=4,
    dropout=0.1,
)
ffn = dict(embed_dims=256, feedforward_channels=1024, ffn_drop=0.1)

model = dict(
    type="dab_mm.TransCenter",
    data_preprocessor=dict(
        type="TrackDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
    ),
    backbone=dict(
        type="dab_mm.ResNet",
        depth=50,
        out_indices=(1, 2, 3),
        frozen_stages=4,
        norm_cfg=dict(type="BN", requires_grad=False),
        norm_eval=True,
        init_cfg=dict(type="Pretrained", checkpoint="torchvision://resnet50"),
    ),
    neck=dict(
        type="ChannelMapper",
        in_channels=[512, 1024, 2048],
        out_channels=256,
        num_outs=4,
        kernel_size=1,
        bias=True,
        norm_cfg=dict(type="GN", num_groups=32),
        act_cfg=None,
    ),
    positional_encoding=dict(
        type="dab_mm.SinePositionalEncoding", num_feats=128, normalize=True, offset=-0.5
    ),
    encoder=dict(
        type="dab_mm.DeformableEncoder",
        num_layers=6,
        layer_cfg=dict(self_attn_cfg=attention, ffn_cfg=ffn),
    ),
    detection_queries=dict(type="dab_mm.QueryNetwork", hidden_dims=512, dropout=0.1),
    tracking_queries=dict(type="dab_mm.LinearQueryNetwork", dropout=0.1),
    decoder=dict(
        with_cp=True,
        type="dab_mm.DualDeformableDecoder",
        num_layers=6,
        layer_cfg=dict(cross_attn_cfg=attention, ffn_cfg=ffn),
    ),
    fusion=dict(type="dab_mm.DeformableFusion", out_channels=64),
    bbox_head=dict(type="dab_mm.TransCenterHead", num_classes=1, hidden_channels=256),
    tracker=dict(  # the authors' plain matching
        type="dab_mm.TransCenterTracker",
        score_thr=0.5,
        birth_thr=0.5,
        match_thr=0.5,
        wake_thr=0.1,
        sleep_frames=60,
        plain_iou=True,
        with_low_scores=False,
        with_motion=False,
        with_appearance=False,
    ),
    train_cfg=dict(max_objects=300),
    test_cfg=dict(max_per_img=300),
)
del attention, ffn

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="dab_mm.AdaptiveClipAdamW", lr=1e-4, weight_decay=1e-4),
    paramwise_cfg=dict(
        custom_keys=dict(backbone=dict(lr_mult=0.1), sampling_offsets=dict(lr_mult=0.1))
    ),
)
auto_scale_lr = dict(enable=False, base_batch_size=4)  # 2 processes of 2 pairs
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=50, val_interval=5)
param_scheduler = [dict(type="MultiStepLR", milestones=[40], gamma=0.1, end=10**9)]
