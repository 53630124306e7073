# DAB-DETR with ResNet-50, as in the paper.
_base_ = "_base_/r50_trunk.py"

attention = dict(embed_dims=256, num_heads=8, dropout=0.0)
ffn = dict(embed_dims=256, feedforward_channels=2048, ffn_drop=0.0, act_cfg=dict(type="PReLU"))

model = dict(
    type="dab_mm.DABDETR",
    num_queries=300,
    num_patterns=0,
    with_random_refpoints=False,
    positional_encoding=dict(
        type="dab_mm.SinePositionalEncoding", num_feats=128, temperature=20, normalize=True
    ),
    encoder=dict(
        type="dab_mm.ScaledPositionEncoder",
        num_layers=6,
        layer_cfg=dict(
            self_attn_cfg=dict(type="dab_mm.MultiheadAttention", **attention), ffn_cfg=ffn
        ),
    ),
    decoder=dict(
        type="dab_mm.AnchorRefineDecoder",
        num_layers=6,
        query_dim=4,
        query_scale_type="cond_elewise",
        with_modulated_hw_attn=True,
        iter_update=True,
        layer_cfg=dict(
            self_attn_cfg=dict(type="dab_mm.ConditionalSelfAttention", **attention),
            cross_attn_cfg=dict(
                type="dab_mm.ModulatedHWCrossAttention", keep_query_pos=False, **attention
            ),
            ffn_cfg=ffn,
        ),
    ),
    bbox_head=dict(
        type="dab_mm.DABDETRHead",
        num_classes=80,
        embed_dims=256,
        bbox_embed_diff_each_layer=False,
        aux_loss=True,
        loss_cls=dict(type="FocalLoss", alpha=0.25, gamma=2.0, loss_weight=1.0),
        loss_bbox=dict(type="L1Loss", loss_weight=5.0),
        loss_iou=dict(type="GIoULoss", loss_weight=2.0),
    ),
    train_cfg=dict(
        assigner=dict(
            type="HungarianAssigner",
            match_costs=[
                dict(type="FocalLossCost", weight=2.0, eps=1e-8),
                dict(type="BBoxL1Cost", weight=5.0, box_format="xywh"),
                dict(type="IoUCost", weight=2.0, iou_mode="giou"),
            ],
        )
    ),
    test_cfg=dict(max_per_img=300),
)
del attention, ffn

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=50, val_interval=1)
# Without `end`, a run that is resumed with more epochs would keep its first schedule's end.
param_scheduler = [dict(type="MultiStepLR", milestones=[40], gamma=0.1, end=10**9)]
