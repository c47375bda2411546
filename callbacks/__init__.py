"""Callbacks for `fit`, `evaluate` and `predict`, with Keras's names and arguments."""

from ipukeras.callbacks.backup_and_restore import BackupAndRestore
from ipukeras.callbacks.base import Callback
from ipukeras.callbacks.csv_logger import CSVLogger
from ipukeras.callbacks.early_stopping import EarlyStopping
from ipukeras.callbacks.history import History
from ipukeras.callbacks.lambda_callback import LambdaCallback
from ipukeras.callbacks.learning_rate_scheduler import LearningRateScheduler
from ipukeras.callbacks.model_checkpoint import ModelCheckpoint
from ipukeras.callbacks.progbar import ProgbarLogger
from ipukeras.callbacks.reduce_lr_on_plateau import ReduceLROnPlateau
from ipukeras.callbacks.tensorboard import TensorBoard
from ipukeras.callbacks.terminate_on_nan import TerminateOnNaN
from ipukeras.callbacks.weight_averaging import WeightAveraging

__all__ = [
    "BackupAndRestore",
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "History",
    "LambdaCallback",
    "LearningRateScheduler",
    "ModelCheckpoint",
    "ProgbarLogger",
    "ReduceLROnPlateau",
    "TensorBoard",
    "TerminateOnNaN",
    "WeightAveraging",
]
