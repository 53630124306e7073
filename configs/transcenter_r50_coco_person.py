# Pre-training on COCO's people, each image paired with a shifted and zoomed copy of itself.
_base_ = "transcenter_r50_mot17.py"

model = dict(backbone=dict(frozen_stages=1))
load_from = (
    "https://download.openmmlab.com/mmdetection/v3.0/deformable_detr/"
    "deformable-detr_r50_16xb2-50e_coco/"
    "deformable-detr_r50_16xb2-50e_coco_20221029_210934-6bc7d21b.pth"
)

data_root = "data/coco/"
train_pipeline = _base_.train_pipeline
train_pipeline[0].transforms[-2].prob = 0.0  # no blur
train_pipeline[0].transforms[-1].zoom = 0.3
train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        _delete_=True,
        type="dab_mm.CocoVideoDataset",
        data_root=data_root,
        ann_file="annotations/instances_train2017.json",
        data_prefix=dict(img_path="train2017"),
        metainfo=dict(classes=("person",)),
        filter_cfg=dict(filter_empty_gt=True),
        pipeline=train_pipeline,
    ),
)
val_dataloader = val_evaluator = val_cfg = None  # stills have no tracks to score

optim_wrapper = dict(optimizer=dict(type="AdamW", lr=2e-4), clip_grad=dict(max_norm=0.1))
auto_scale_lr = dict(base_batch_size=16)  # 4 processes of 4 pairs
