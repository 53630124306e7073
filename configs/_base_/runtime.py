_base_ = "plugin.py"

default_scope = "mmdet"
runner_type = "dab_mm.Runner"
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(type="dab_mm.CheckpointHook", interval=1),
    steadiness=dict(type="dab_mm.SteadinessHook"),
    weights=dict(type="dab_mm.WeightsHook"),
    visualization=dict(type="dab_mm.DetVisualizationHook"),
)
env_cfg = dict(
    mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0), dist_cfg=dict(backend="nccl")
)
visualizer = dict(
    type="DetLocalVisualizer", name="visualizer", vis_backends=[dict(type="LocalVisBackend")]
)
log_processor = dict(type="LogProcessor", window_size=50, by_epoch=True)
log_level = "INFO"
load_from = None
resume = False
