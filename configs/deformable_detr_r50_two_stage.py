# The queries are made of the encoder's best proposals.
_base_ = "deformable_detr_r50_refine.py"
model = dict(as_two_stage=True)
