# The last stage is dilated instead of strided: four times as many image tokens.
_base_ = "dab_detr_r50.py"

model = dict(backbone=dict(dc5=True))
