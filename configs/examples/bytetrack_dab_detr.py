# MMDetection's ByteTrack with DAB-DETR as its detector, and our tracker in ByteTracker's place.
# It is for testing, and takes a detector's checkpoint.
_base_ = "../_base_/mot.py"

detector = __import__("dab_mm.config_files").config_files.read_config("dab_detr_r50").model

model = dict(
    type="ByteTrack",
    # ByteTrack never calls its detector's preprocessor, so the pixels are normalised here.
    data_preprocessor=dict(detector.pop("data_preprocessor"), type="TrackDataPreprocessor"),
    detector=detector,
    tracker=dict(type="dab_mm.TransCenterTracker", score_thr=0.4, birth_thr=0.5),
)
del detector

test_pipeline = _base_.test_pipeline
test_pipeline[0].transforms[-1] = dict(type="Resize", scale=(1333, 800), keep_ratio=True)
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
train_dataloader = val_dataloader = val_evaluator = val_cfg = None
