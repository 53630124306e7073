# Pre-training on COCO's people, each image paired with another warp of itself.
_base_ = ["transcenter_lite_mot17.py", "_base_/people.py"]

train_pipeline = _base_.train_pipeline
train_pipeline[0].transforms[-3].prob = 0.0  # no blur
train_dataloader = dict(dataset=dict(_base_.coco_people, _delete_=True, pipeline=train_pipeline))
val_dataloader = val_evaluator = val_cfg = None  # stills have no tracks to score

optim_wrapper = dict(optimizer=dict(lr=2e-4), clip_grad=dict(max_norm=0.1))
auto_scale_lr = dict(base_batch_size=16)  # 4 processes of 4 pairs
