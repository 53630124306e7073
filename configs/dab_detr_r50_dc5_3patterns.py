_base_ = "dab_detr_r50_dc5.py"

model = dict(num_patterns=3)
