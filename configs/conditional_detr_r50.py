# Conditional DETR with ResNet-50, as in the paper: DETR's trunk on DAB-DETR's loss and schedule.
_base_ = "detr_r50.py"

model = dict(
    type="dab_mm.ConditionalDETR",
    num_queries=300,
    decoder=dict(
        type="dab_mm.ConditionalDecoder",
        learned_points=False,
        layer_cfg=dict(
            self_attn_cfg=dict(type="dab_mm.ConditionalSelfAttention"),
            cross_attn_cfg=dict(type="dab_mm.ConditionalCrossAttention", add_position=False),
        ),
    ),
    bbox_head=dict(
        type="dab_mm.ConditionalDETRHead",
        loss_cls=dict(_delete_=True, type="FocalLoss", alpha=0.25, gamma=2.0, loss_weight=2.0),
    ),
    train_cfg=dict(
        assigner=dict(
            match_costs=[
                dict(type="FocalLossCost", weight=2.0, eps=1e-8),
                dict(type="BBoxL1Cost", weight=5.0, box_format="xywh"),
                dict(type="IoUCost", weight=2.0, iou_mode="giou"),
            ]
        )
    ),
)

train_cfg = dict(max_epochs=50)
param_scheduler = [dict(type="MultiStepLR", milestones=[40], gamma=0.1, end=10**9)]
auto_scale_lr = dict(base_batch_size=16)
