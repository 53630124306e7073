_base_ = "transcenter_lite_mot17.py"

model = dict(
    tracker=dict(association="v2_mot20", score_thr=0.4, birth_thr=0.5),
    train_cfg=dict(max_objects=500),
    test_cfg=dict(max_per_img=500, clip_boxes=True),
)

data_root = "data/MOT20/"
train_dataloader = dict(dataset=dict(data_root=data_root, max_frame_gap=4))
val_dataloader = dict(dataset=dict(data_root=data_root))
test_dataloader = val_dataloader
