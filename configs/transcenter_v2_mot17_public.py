# Tracks start only at the benchmark's own detections.
_base_ = "transcenter_v2_mot17.py"

model = dict(tracker=dict(public=True))
val_dataloader = dict(dataset=dict(public=True))
test_dataloader = val_dataloader
