_base_ = "conditional_detr_r50.py"

model = dict(decoder=dict(learned_points=True))
