# Training on MOT17 and CrowdHuman together. `--data DIR` replaces the first of the two.
_base_ = "../transcenter_r50_mot17.py"

stills = dict(
    type="dab_mm.CrowdHumanDataset",
    data_root="data/crowdhuman/",
    ann_file="annotation_train.odgt",
    data_prefix=dict(img_path="train/Images"),
    pipeline=_base_.train_pipeline,
)
train_dataloader = dict(
    dataset=dict(
        _delete_=True, type="ConcatDataset", datasets=[_base_.train_dataloader.dataset, stills]
    )
)
del stills
