# The second, optional pre-training.
_base_ = "transcenter_v2_coco_person.py"

load_from = "work_dirs/transcenter_v2_coco_person/epoch_50.pth"
model = dict(train_cfg=dict(max_objects=500))
train_dataloader = dict(dataset=_base_.crowdhuman)
optim_wrapper = dict(optimizer=dict(lr=2e-5))
