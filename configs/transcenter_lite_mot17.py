# TransCenter-Lite, fine-tuned on MOT17. Set `load_from` to the result of the COCO stage.
_base_ = "transcenter_v2_mot17.py"

model = dict(
    backbone=dict(
        embed_dims=32,
        num_layers=[2, 2, 2, 2],
        init_cfg=dict(
            checkpoint="https://github.com/whai362/PVT/releases/download/v2/pvt_v2_b0.pth"
        ),
    ),
    neck=dict(in_channels=[32, 64, 160, 256]),
    bbox_head=dict(shared_box_branch=True, act_cfg=dict(type="SiLU")),
    decoder=dict(
        num_layers=4,
        layer_cfg=dict(
            self_attn_cfg=None,
            cross_attn_cfg=dict(num_levels=1),
            ffn_cfg=dict(feedforward_channels=512),
        ),
    ),
    displacement_head=dict(joined_dims=None, act_cfg=dict(type="SiLU")),
)

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[0].transforms[-2].scale = test_pipeline[0].transforms[-1].scale = (1088, 608)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
