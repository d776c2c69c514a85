"""An encrypted feature memory, from which a classifier keeps learning without keeping images.

These names are the whole public API; every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from featmem.version import VERSION

if TYPE_CHECKING:
    from featmem.audit.lineage import Trace
    from featmem.audit.log import Log
    from featmem.audit.log_export import LogCheck
    from featmem.audit.verify import Verification
    from featmem.errors import (
        BusyError,
        DamagedError,
        FeatmemError,
        InputError,
        StorageError,
        SupersededError,
        UsageError,
        WrongKeyError,
    )
    from featmem.learn.metrics import Scores
    from featmem.memory.erasure import Erasure
    from featmem.memory.memory import Memory, open
    from featmem.memory.reading import Batch
    from featmem.recipe import Recipe
    from featmem.workflows.audit_leakage import Leakage, audit_leakage
    from featmem.workflows.audit_log import audit_check_log, audit_log
    from featmem.workflows.audit_report import Report, audit_report
    from featmem.workflows.audit_trace import audit_trace
    from featmem.workflows.backup import BackupResult, RestoreResult, backup, restore
    from featmem.workflows.dataset import FeatureDataset
    from featmem.workflows.erase import erase
    from featmem.workflows.evaluate import Evaluation, evaluate
    from featmem.workflows.export import ExportResult, export
    from featmem.workflows.holders import (
        Holder,
        add_holder,
        list_holders,
        remove_holder,
        rotate_keys,
    )
    from featmem.workflows.import_features import ImportResult, import_features
    from featmem.workflows.ingest import ingest
    from featmem.workflows.ingest_summary import IngestResult
    from featmem.workflows.init import init
    from featmem.workflows.label import LabelResult, label
    from featmem.workflows.listen import ListenResult, listen
    from featmem.workflows.peers import Peer, add_peer, list_peers, peer_card, remove_peer
    from featmem.workflows.predict import Prediction, PredictResult, predict
    from featmem.workflows.preview import PreviewResult, preview
    from featmem.workflows.receive import ReceiveResult, receive
    from featmem.workflows.send import SendResult, send
    from featmem.workflows.status import Status, status
    from featmem.workflows.update import UpdateResult, update
    from featmem.workflows.verify import audit_verify

__version__ = VERSION

__all__ = [
    "BackupResult",
    "Batch",
    "BusyError",
    "DamagedError",
    "Erasure",
    "Evaluation",
    "ExportResult",
    "FeatmemError",
    "FeatureDataset",
    "Holder",
    "ImportResult",
    "IngestResult",
    "InputError",
    "LabelResult",
    "Leakage",
    "ListenResult",
    "Log",
    "LogCheck",
    "Memory",
    "Peer",
    "PredictResult",
    "Prediction",
    "PreviewResult",
    "ReceiveResult",
    "Recipe",
    "Report",
    "RestoreResult",
    "Scores",
    "SendResult",
    "Status",
    "StorageError",
    "SupersededError",
    "Trace",
    "UpdateResult",
    "UsageError",
    "Verification",
    "WrongKeyError",
    "add_holder",
    "add_peer",
    "audit_check_log",
    "audit_leakage",
    "audit_log",
    "audit_report",
    "audit_trace",
    "audit_verify",
    "backup",
    "erase",
    "evaluate",
    "export",
    "import_features",
    "ingest",
    "init",
    "label",
    "list_holders",
    "list_peers",
    "listen",
    "open",
    "peer_card",
    "predict",
    "preview",
    "receive",
    "remove_holder",
    "remove_peer",
    "restore",
    "rotate_keys",
    "send",
    "status",
    "update",
]

_MODULES = {
    "errors": (
        "BusyError",
        "DamagedError",
        "FeatmemError",
        "InputError",
        "StorageError",
        "SupersededError",
        "UsageError",
        "WrongKeyError",
    ),
    "audit.lineage": ("Trace",),
    "audit.log": ("Log",),
    "audit.log_export": ("LogCheck",),
    "audit.verify": ("Verification",),
    "learn.metrics": ("Scores",),
    "memory.erasure": ("Erasure",),
    "memory.memory": ("Memory", "open"),
    "memory.reading": ("Batch",),
    "recipe": ("Recipe",),
    "workflows.audit_leakage": ("Leakage", "audit_leakage"),
    "workflows.audit_log": ("audit_check_log", "audit_log"),
    "workflows.audit_report": ("Report", "audit_report"),
    "workflows.audit_trace": ("audit_trace",),
    "workflows.backup": ("BackupResult", "RestoreResult", "backup", "restore"),
    "workflows.erase": ("erase",),
    "workflows.evaluate": ("Evaluation", "evaluate"),
    "workflows.holders": ("Holder", "add_holder", "list_holders", "remove_holder", "rotate_keys"),
    "workflows.ingest": ("ingest",),
    "workflows.ingest_summary": ("IngestResult",),
    "workflows.init": ("init",),
    "workflows.label": ("LabelResult", "label"),
    "workflows.predict": ("Prediction", "PredictResult", "predict"),
    "workflows.preview": ("PreviewResult", "preview"),
    "workflows.status": ("Status", "status"),
    "workflows.update": ("UpdateResult", "update"),
    "workflows.verify": ("audit_verify",),
    "workflows.peers": ("Peer", "add_peer", "list_peers", "peer_card", "remove_peer"),
    "workflows.send": ("SendResult", "send"),
    "workflows.receive": ("ReceiveResult", "receive"),
    "workflows.listen": ("ListenResult", "listen"),
    "workflows.export": ("ExportResult", "export"),
    "workflows.import_features": ("ImportResult", "import_features"),
    "workflows.dataset": ("FeatureDataset",),
}

if not TYPE_CHECKING:
    # A name is imported when it is first used, so that `status` never waits for torch.
    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"featmem.{module}"), name)
        raise AttributeError(f"module 'featmem' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
