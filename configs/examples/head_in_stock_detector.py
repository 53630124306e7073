# Our head inside MMDetection's own DABDETR.
_base_ = ["../_base_/plugin.py", "mmdet::dab_detr/dab-detr_r50_8xb2-50e_coco.py"]

model = dict(bbox_head=dict(type="dab_mm.DABDETRHead"))
