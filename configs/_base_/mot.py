# MOT17, split into halves. `--data DIR` replaces the paths and the classes.
_base_ = "runtime.py"

data_root = "data/MOT17/"
train_pipeline = [
    dict(
        type="TransformBroadcaster",
        share_random_params=True,
        transforms=[
            dict(type="dab_mm.LoadImage"),
            dict(type="dab_mm.LoadTrackAnnotations"),
            dict(type="RandomFlip", prob=0.5),
            dict(type="dab_mm.RandomColor", prob=0.2),
            dict(type="dab_mm.RandomBlur", prob=0.1),
            dict(type="dab_mm.Letterbox", scale=(1088, 640), zoom=0.2, shift=0.1),
        ],
    ),
    dict(type="dab_mm.PackTrackInputs"),
]
test_pipeline = [
    dict(
        type="TransformBroadcaster",
        transforms=[
            dict(type="dab_mm.LoadImage"),
            dict(type="dab_mm.Letterbox", scale=(1088, 640)),
        ],
    ),
    dict(type="dab_mm.PackTrackInputs"),
]

train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="dab_mm.MOTDataset",
        data_root=data_root,
        data_prefix=dict(img_path="train"),
        half="first",
        max_frame_gap=2,
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=1,
    sampler=dict(type="dab_mm.ClipSampler"),
    dataset=dict(
        type="dab_mm.MOTDataset",
        data_root=data_root,
        data_prefix=dict(img_path="train"),
        half="second",
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader

val_evaluator = dict(type="dab_mm.MOTChallengeMetric")
test_evaluator = val_evaluator
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
default_hooks = dict(visualization=dict(type="dab_mm.TrackVisualizationHook"))
