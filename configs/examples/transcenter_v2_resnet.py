# A narrow TransCenter-Lite on a ResNet-18, for frames of 512x384.
_base_ = "../transcenter_lite_mot17.py"

width = 64
model = dict(
    backbone=dict(
        _delete_=True,
        type="dab_mm.ResNet",
        depth=18,
        out_indices=(0, 1, 2, 3),
        frozen_stages=1,
        norm_cfg=dict(type="BN", requires_grad=False),
        init_cfg=dict(type="Pretrained", checkpoint="hf://timm/resnet18.a1_in1k"),
    ),
    neck=dict(in_channels=[64, 128, 256, 512], out_channels=width, norm_cfg=dict(num_groups=8)),
    fusion=dict(out_channels=32),
    bbox_head=dict(hidden_channels=width, act_cfg=None),
    tracking_queries=dict(hidden_dims=2 * width),
    decoder=dict(
        num_layers=2,
        layer_cfg=dict(
            cross_attn_cfg=dict(embed_dims=width, num_heads=4),
            ffn_cfg=dict(embed_dims=width, feedforward_channels=2 * width),
        ),
    ),
    displacement_head=dict(hidden_dims=width),
)
del width

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[0].transforms[-2].scale = test_pipeline[0].transforms[-1].scale = (512, 384)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
