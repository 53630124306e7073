# TransCenter v2, fine-tuned on MOT17. Set `load_from` to the result of the COCO stage.
_base_ = "_base_/mot.py"

model = dict(
    type="dab_mm.TransCenterV2",
    data_preprocessor=dict(
        type="TrackDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
    ),
    backbone=dict(
        type="dab_mm.PyramidVisionTransformerV2",
        embed_dims=64,
        num_layers=[3, 4, 6, 3],
        init_cfg=dict(
            type="Pretrained",
            checkpoint="https://github.com/whai362/PVT/releases/download/v2/pvt_v2_b2.pth",
        ),
    ),
    neck=dict(
        type="dab_mm.LevelProjections",
        in_channels=[64, 128, 320, 512],
        out_channels=256,
        kernel_size=1,
        bias=True,
        norm_cfg=dict(type="GN", num_groups=32),
        act_cfg=None,
    ),
    fusion=dict(type="dab_mm.DeformableFusion", out_channels=64),
    bbox_head=dict(type="dab_mm.CentreHead", num_classes=1, hidden_channels=256),
    tracking_queries=dict(type="dab_mm.QueryNetwork", hidden_dims=512, dropout=0.1),
    decoder=dict(
        type="dab_mm.TrackDecoder",
        num_layers=6,
        layer_cfg=dict(
            self_attn_cfg=dict(embed_dims=256, num_heads=8, dropout=0.1),
            cross_attn_cfg=dict(
                embed_dims=256, num_heads=8, num_levels=4, num_points=9, dropout=0.1
            ),
            ffn_cfg=dict(embed_dims=256, feedforward_channels=1024, ffn_drop=0.1),
        ),
    ),
    displacement_head=dict(type="dab_mm.DisplacementHead", hidden_dims=256, joined_dims=64),
    tracker=dict(
        type="dab_mm.TransCenterTracker",
        association="v2_mot17",
        score_thr=0.3,
        birth_thr=0.4,
        match_thr=0.1,
        wake_thr=0.1,
    ),
    train_cfg=dict(max_objects=300),
    test_cfg=dict(max_per_img=300),
)

letterbox = dict(type="dab_mm.Letterbox", scale=(1088, 640), interpolation="area", centred=True)
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[0].transforms[-1:] = [dict(letterbox), dict(type="dab_mm.RandomWarp")]
test_pipeline[0].transforms[-1] = dict(letterbox)
train_dataloader = dict(batch_size=4, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
del letterbox

sync_bn = "torch"
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=2e-5, weight_decay=1e-4),
    clip_grad=dict(max_norm=35.0),
    paramwise_cfg=dict(custom_keys=dict(sampling_offsets=dict(lr_mult=0.1))),
)
auto_scale_lr = dict(enable=False, base_batch_size=8)  # 2 processes of 4 pairs
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=50, val_interval=5)
param_scheduler = [dict(type="MultiStepLR", milestones=[40], gamma=0.1, end=10**9)]
