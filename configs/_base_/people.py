# Still images of people, on which trackers are pre-trained. Each needs a `pipeline`.
coco_people = dict(
    type="dab_mm.CocoVideoDataset",
    data_root="data/coco/",
    ann_file="annotations/instances_train2017.json",
    data_prefix=dict(img_path="train2017"),
    metainfo=dict(classes=("person",)),
    filter_cfg=dict(filter_empty_gt=True),
)
crowdhuman = dict(
    type="dab_mm.CrowdHumanDataset",
    data_root="data/crowdhuman/",
    ann_file="annotation_train.odgt",
    data_prefix=dict(img_path="train/Images"),
)
