# DAB-Deformable-DETR with ResNet-50: DAB-DETR's loss and schedule, on four levels.
_base_ = "dab_detr_r50.py"

attention = dict(embed_dims=256, num_heads=8, dropout=0.0)
deformable = dict(
    _delete_=True,
    type="dab_mm.MultiScaleDeformableAttention",
    num_levels=4,
    num_points=4,
    **attention,
)
ffn = dict(act_cfg=dict(type="ReLU"))

model = dict(
    type="dab_mm.DABDeformableDETR",
    anchors_from_encoder=False,
    backbone=dict(out_indices=(1, 2, 3)),
    neck=dict(
        in_channels=[512, 1024, 2048],
        num_outs=4,
        bias=True,
        norm_cfg=dict(type="GN", num_groups=32),
    ),
    positional_encoding=dict(temperature=10000, offset=-0.5),
    encoder=dict(
        type="dab_mm.DeformableEncoder", layer_cfg=dict(self_attn_cfg=deformable, ffn_cfg=ffn)
    ),
    decoder=dict(
        type="dab_mm.DeformableAnchorDecoder",
        layer_cfg=dict(
            self_attn_cfg=dict(type="dab_mm.MultiheadAttention"),
            cross_attn_cfg=deformable,
            ffn_cfg=ffn,
        ),
    ),
    bbox_head=dict(bbox_embed_diff_each_layer=True, class_embed_diff_each_layer=True),
)
del attention, deformable, ffn
