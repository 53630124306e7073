# A tiny TransCenter that learns the demo's moving shapes from scratch, in minutes on a CPU.
_base_ = "transcenter_r18_finetune.py"

width = 32
attention = dict(embed_dims=width, num_heads=1, num_levels=2)
ffn = dict(embed_dims=width, feedforward_channels=2 * width)

model = dict(
    backbone=dict(
        base_channels=16,
        stage_blocks=(2, 2),
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(1,),
        frozen_stages=-1,
        norm_cfg=dict(requires_grad=True),
        norm_eval=False,
        init_cfg=None,
    ),
    neck=dict(in_channels=[32], out_channels=width, num_outs=2),
    positional_encoding=dict(num_feats=width // 2),
    encoder=dict(layer_cfg=dict(self_attn_cfg=attention, ffn_cfg=ffn)),
    detection_queries=dict(hidden_dims=width),
    decoder=dict(with_cp=False, layer_cfg=dict(cross_attn_cfg=attention, ffn_cfg=ffn)),
    bbox_head=dict(num_classes=3, hidden_channels=32, loss_weights=dict(heatmap=3.0)),
)
del width, attention, ffn

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[0].transforms[-1].update(zoom=0.05, shift=0.03)
train_pipeline[0].transforms[-1].scale = test_pipeline[0].transforms[-1].scale = (96, 96)
train_dataloader = dict(batch_size=4, num_workers=0, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(num_workers=0, dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=4e-3), paramwise_cfg=None)
train_cfg = dict(max_iters=1200)
default_hooks = dict(
    logger=dict(interval=100),
    checkpoint=dict(interval=-1, max_keep_ckpts=-1, filename_tmpl="model.pth"),
)
custom_hooks = []
randomness = dict(seed=0)
