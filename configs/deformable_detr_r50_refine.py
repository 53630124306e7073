# Each decoder layer refines the boxes of the one before.
_base_ = "deformable_detr_r50.py"
model = dict(with_box_refine=True)
