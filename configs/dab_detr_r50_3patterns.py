_base_ = "dab_detr_r50.py"

model = dict(num_patterns=3)
