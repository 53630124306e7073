# MMDetection's DAB-DETR config, turned into ours by its type alone.
_base_ = ["../_base_/plugin.py", "mmdet::dab_detr/dab-detr_r50_8xb2-50e_coco.py"]

model = dict(type="dab_mm.DABDETR")
