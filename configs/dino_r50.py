# DINO with ResNet-50 on four levels, as MMDetection trains it for 12 epochs.
_base_ = "deformable_detr_r50_two_stage.py"

attention = dict(dropout=0.0)
ffn = dict(feedforward_channels=2048, ffn_drop=0.0)

model = dict(
    type="dab_mm.DINO",
    num_queries=900,
    dn_cfg=dict(label_noise_scale=0.5, box_noise_scale=1.0, group_cfg=dict(num_dn_queries=100)),
    positional_encoding=dict(temperature=20, offset=0.0),
    encoder=dict(layer_cfg=dict(self_attn_cfg=attention, ffn_cfg=ffn)),
    decoder=dict(layer_cfg=dict(self_attn_cfg=attention, cross_attn_cfg=attention, ffn_cfg=ffn)),
    bbox_head=dict(type="dab_mm.DINOHead", loss_cls=dict(loss_weight=1.0)),
    test_cfg=dict(max_per_img=300),
)
del attention, ffn

optim_wrapper = dict(
    optimizer=dict(lr=1e-4),
    paramwise_cfg=dict(custom_keys=dict(_delete_=True, backbone=dict(lr_mult=0.1))),
)
auto_scale_lr = dict(base_batch_size=16)
train_cfg = dict(max_epochs=12)
param_scheduler = [dict(type="MultiStepLR", milestones=[11], gamma=0.1, end=10**9)]
