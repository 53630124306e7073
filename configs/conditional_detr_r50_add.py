# The ablation that adds content and position instead of joining them.
_base_ = "conditional_detr_r50.py"

model = dict(decoder=dict(layer_cfg=dict(cross_attn_cfg=dict(add_position=True))))
