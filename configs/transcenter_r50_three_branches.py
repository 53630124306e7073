# The form in the paper: heatmap, size and displacement, and two query networks of two layers.
_base_ = "transcenter_r50_mot17.py"

model = dict(
    tracking_queries=dict(type="dab_mm.QueryNetwork"),
    bbox_head=dict(with_offsets=False, loss_weights=dict(giou=0.0)),
)
