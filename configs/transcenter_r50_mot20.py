_base_ = "transcenter_r50_mot17.py"

model = dict(train_cfg=dict(max_objects=500), test_cfg=dict(max_per_img=500))

data_root = "data/MOT20/"
train_pipeline = _base_.train_pipeline
train_pipeline[0].transforms[-1].shift_per_axis = True
train_dataloader = dict(dataset=dict(data_root=data_root, pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(data_root=data_root))
test_dataloader = val_dataloader
