"""MMDetection's DINO and Deformable DETR configs, made small."""

from importlib.resources import files

from helpers import _replace, build, randomised
from mmengine import Config

CONFIGS = {
    path.name.removesuffix(".py"): path
    for folder in ("deformable_detr", "dino")
    for path in (files("mmdet") / ".mim/configs" / folder).iterdir()
    if path.name.endswith(".py")
}
PLAIN = "deformable-detr_r50_16xb2-50e_coco"
REFINE = "deformable-detr-refine_r50_16xb2-50e_coco"
TWO_STAGE = "deformable-detr-refine-twostage_r50_16xb2-50e_coco"
DINO = "dino-4scale_r50_8xb2-12e_coco"
SWIN = "dino-5scale_swin-l_8xb2-12e_coco"


def full_size(name):
    """Without dropout or downloads."""
    cfg = Config.fromfile(CONFIGS[name])
    cfg.model.backbone.init_cfg = None
    _replace(cfg.model, dropout=0.0, ffn_drop=0.0, drop_path_rate=0.0)
    if "DINO" not in cfg.model.type:  # these configs leave it at mmcv's default
        cfg.model.encoder.layer_cfg.self_attn_cfg.dropout = 0.0
        cfg.model.decoder.layer_cfg.cross_attn_cfg.dropout = 0.0
    return cfg


def small(name, **settings):
    """With 3 classes. It keeps its 256 channels, the only width at which stock's two stages work.

    `settings` are dotted paths below ``model``.
    """
    cfg = full_size(name)
    _replace(cfg.model, feedforward_channels=48, num_classes=3, num_queries=12, max_per_img=12)
    cfg.model.encoder.num_layers, cfg.model.decoder.num_layers = 1, 3
    if cfg.model.backbone.type == "ResNet":
        cfg.model.backbone.update(depth=18, base_channels=8, stem_channels=8)
        cfg.model.neck.in_channels = [16, 32, 64]
    else:
        cfg.model.backbone.update(embed_dims=8, depths=[2, 1, 1, 2], num_heads=[1, 2, 2, 2])
        cfg.model.neck.in_channels = [8, 16, 32, 64]
    if "dn_cfg" in cfg.model:
        cfg.model.dn_cfg.group_cfg.num_dn_queries //= 10
    cfg.merge_from_dict({f"model.{path}": value for path, value in settings.items()})
    return cfg


def pair(cfg):
    """MMDetection's model with random weights, and ours with the same."""
    stock, ours = build(cfg), build(cfg, type=f"dab_mm.{cfg.model.type}")
    stock.level_embed.data.normal_()  # it is uninitialised memory
    ours.load_state_dict(randomised(stock).state_dict())
    return stock, ours
