# After that, any part can be swapped: here the backbone and the decoder's cross-attention.
_base_ = "from_stock_config.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="ResNeXt",
        depth=50,
        groups=32,
        base_width=4,
        out_indices=(3,),
        frozen_stages=1,
        norm_cfg=dict(type="BN", requires_grad=False),
        init_cfg=dict(type="Pretrained", checkpoint="torchvision://resnext50_32x4d"),
    ),
    decoder=dict(layer_cfg=dict(cross_attn_cfg=dict(type="dab_mm.ConditionalCrossAttention"))),
)
