# The second, optional pre-training.
_base_ = "transcenter_r50_coco_person.py"

load_from = "work_dirs/transcenter_r50_coco_person/epoch_50.pth"

data_root = "data/crowdhuman/"
train_dataloader = dict(
    dataset=dict(
        type="dab_mm.CrowdHumanDataset",
        data_root=data_root,
        ann_file="annotation_train.odgt",
        data_prefix=dict(img_path="train/Images"),
    )
)
