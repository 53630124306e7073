# DETR with ResNet-50, on the paper's long schedule.
_base_ = "_base_/r50_trunk.py"

attention = dict(type="dab_mm.MultiheadAttention", embed_dims=256, num_heads=8, dropout=0.1)
ffn = dict(embed_dims=256, feedforward_channels=2048, ffn_drop=0.1, act_cfg=dict(type="ReLU"))

model = dict(
    type="dab_mm.DETR",
    num_queries=100,
    positional_encoding=dict(
        type="dab_mm.SinePositionalEncoding", num_feats=128, temperature=10000, normalize=True
    ),
    encoder=dict(
        type="dab_mm.TransformerEncoder",
        num_layers=6,
        layer_cfg=dict(self_attn_cfg=attention, ffn_cfg=ffn),
    ),
    decoder=dict(
        type="dab_mm.TransformerDecoder",
        num_layers=6,
        layer_cfg=dict(self_attn_cfg=attention, cross_attn_cfg=attention, ffn_cfg=ffn),
    ),
    bbox_head=dict(
        type="dab_mm.DETRHead",
        num_classes=80,
        embed_dims=256,
        loss_cls=dict(type="CrossEntropyLoss", class_weight=1.0, bg_cls_weight=0.1),
        loss_bbox=dict(type="L1Loss", loss_weight=5.0),
        loss_iou=dict(type="GIoULoss", loss_weight=2.0),
    ),
    train_cfg=dict(
        assigner=dict(
            type="HungarianAssigner",
            match_costs=[
                dict(type="ClassificationCost", weight=1.0),
                dict(type="BBoxL1Cost", weight=5.0, box_format="xywh"),
                dict(type="IoUCost", weight=2.0, iou_mode="giou"),
            ],
        )
    ),
    test_cfg=dict(max_per_img=100),
)
del attention, ffn

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=500, val_interval=1)
param_scheduler = [dict(type="MultiStepLR", milestones=[400], gamma=0.1, end=10**9)]
auto_scale_lr = dict(base_batch_size=64)
