"""PyTorch Lightning: drop-ins for `RayTrainReportCallback` and `prepare_trainer` of `ray.train.lightning`."""

from .callback import RayTrainReportCallback, prepare_trainer

__all__ = ["RayTrainReportCallback", "prepare_trainer"]
