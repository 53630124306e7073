# Deformable DETR with ResNet-50, as MMDetection trains it.
_base_ = "_base_/r50_trunk.py"

attention = dict(embed_dims=256, num_heads=8, dropout=0.1)
deformable = dict(num_levels=4, num_points=4, **attention)
ffn = dict(embed_dims=256, feedforward_channels=1024, ffn_drop=0.1)

model = dict(
    type="dab_mm.DeformableDETR",
    num_queries=300,
    with_box_refine=False,
    as_two_stage=False,
    backbone=dict(out_indices=(1, 2, 3)),
    neck=dict(in_channels=[512, 1024, 2048], num_outs=4, norm_cfg=dict(type="GN", num_groups=32)),
    positional_encoding=dict(num_feats=128, temperature=10000, normalize=True, offset=-0.5),
    encoder=dict(num_layers=6, layer_cfg=dict(self_attn_cfg=deformable, ffn_cfg=ffn)),
    decoder=dict(
        num_layers=6,
        layer_cfg=dict(self_attn_cfg=attention, cross_attn_cfg=deformable, ffn_cfg=ffn),
    ),
    bbox_head=dict(
        type="dab_mm.DeformableDETRHead",
        num_classes=80,
        embed_dims=256,
        loss_cls=dict(type="FocalLoss", alpha=0.25, gamma=2.0, loss_weight=2.0),
        loss_bbox=dict(type="L1Loss", loss_weight=5.0),
        loss_iou=dict(type="GIoULoss", loss_weight=2.0),
    ),
    train_cfg=dict(
        assigner=dict(
            type="HungarianAssigner",
            match_costs=[
                dict(type="FocalLossCost", weight=2.0),
                dict(type="BBoxL1Cost", weight=5.0, box_format="xywh"),
                dict(type="IoUCost", weight=2.0, iou_mode="giou"),
            ],
        )
    ),
    test_cfg=dict(max_per_img=100),
)
del attention, deformable, ffn

optim_wrapper = dict(
    optimizer=dict(lr=2e-4),
    paramwise_cfg=dict(
        custom_keys=dict(sampling_offsets=dict(lr_mult=0.1), reference_points=dict(lr_mult=0.1))
    ),
)
auto_scale_lr = dict(base_batch_size=32)  # 16 processes of 2 images
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=50, val_interval=1)
# Without `end`, a run that is resumed with more epochs would keep its first schedule's end.
param_scheduler = [dict(type="MultiStepLR", milestones=[40], gamma=0.1, end=10**9)]
