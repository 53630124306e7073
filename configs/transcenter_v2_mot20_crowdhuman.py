# MOT20 and CrowdHuman together, from ImageNet's weights. `--data DIR` replaces the former.
_base_ = ["transcenter_v2_mot20.py", "_base_/people.py"]

both = [_base_.train_dataloader.dataset, dict(_base_.crowdhuman, pipeline=_base_.train_pipeline)]
train_dataloader = dict(dataset=dict(_delete_=True, type="ConcatDataset", datasets=both))
del both

optim_wrapper = dict(optimizer=dict(lr=2e-4))
train_cfg = dict(max_epochs=150)
param_scheduler = [dict(type="MultiStepLR", milestones=[100], gamma=0.1, end=10**9)]
