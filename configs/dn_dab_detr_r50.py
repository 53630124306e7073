_base_ = "dab_detr_r50.py"

model = dict(
    denoising=dict(type="dab_mm.DenoisingQueries", num_groups=5, box_noise=0.4, label_noise=0.2)
)
