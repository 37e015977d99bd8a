"""RETURNN's names and signatures, in one flat namespace.

Names are imported on first use, so that datasets never wait for torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from returnn_bridge.core.exports import lazy_exports

if TYPE_CHECKING:
    from returnn_bridge.compat.batches import collate_batch, create_data_loader_from_batches
    from returnn_bridge.compat.callbacks import (
        ReturnnDatasetResetDefaultEpochCounterCallback,
        ReturnnDatasetResetMpSharedEpochCallback,
        ReturnnDatasetResetNoOpCallback,
    )
    from returnn_bridge.compat.combined import CombinedDataset
    from returnn_bridge.compat.concat import ConcatDataset, MultiEpochDataset
    from returnn_bridge.compat.concat_seqs import ConcatSeqsDataset
    from returnn_bridge.compat.config import init_dataset
    from returnn_bridge.compat.dataset import Dataset
    from returnn_bridge.compat.distribute_files import DistributeFilesDataset
    from returnn_bridge.compat.epoch_filter import EpochWiseFilter
    from returnn_bridge.compat.hdf import HDFDataset, NextGenHDFDataset
    from returnn_bridge.compat.hdf_writers import HDFDatasetWriter, SimpleHDFWriter
    from returnn_bridge.compat.huggingface import HuggingFaceDataset
    from returnn_bridge.compat.lm import LmDataset
    from returnn_bridge.compat.map_dataset import MapDatasetBase, MapDatasetWrapper
    from returnn_bridge.compat.map_wrappers import (
        ReturnnDatasetFullMapDataPipe,
        ReturnnDatasetPerEpochMapDataPipe,
    )
    from returnn_bridge.compat.meta import MetaDataset
    from returnn_bridge.compat.multi_proc import MultiProcDataset
    from returnn_bridge.compat.numpy_dump import NumpyDumpDataset
    from returnn_bridge.compat.oggzip import ExtractAudioFeatures, OggZipDataset
    from returnn_bridge.compat.pipeline import (
        BatchingIterDataPipe,
        BucketOrderingIterDataPipe,
        ChunkingIterDataPipe,
        LenFilterDataPipe,
        ShufflingDataPipe,
    )
    from returnn_bridge.compat.postprocessing import (
        LaplaceOrdering,
        PostprocessingDataset,
        Sequential,
    )
    from returnn_bridge.compat.sprint import SprintCacheDataset
    from returnn_bridge.compat.static import StaticDataset
    from returnn_bridge.compat.tensor_dict import Dim, Tensor, TensorDict
    from returnn_bridge.compat.text_dict import TextDictDataset
    from returnn_bridge.compat.translation import TranslationDataset
    from returnn_bridge.compat.variable import VariableDataset
    from returnn_bridge.compat.vocabularies import (
        BytePairEncoding,
        CharacterTargets,
        HuggingFaceTokenizer,
        SamplingBytePairEncoding,
        SentencePieces,
        Utf8ByteTargets,
        Vocabulary,
    )
    from returnn_bridge.compat.wrappers import ReturnnDatasetIterDataPipe

_HOMES = {
    "batches": ("collate_batch", "create_data_loader_from_batches"),
    "callbacks": (
        "ReturnnDatasetResetDefaultEpochCounterCallback",
        "ReturnnDatasetResetMpSharedEpochCallback",
        "ReturnnDatasetResetNoOpCallback",
    ),
    "combined": ("CombinedDataset",),
    "concat": ("ConcatDataset", "MultiEpochDataset"),
    "concat_seqs": ("ConcatSeqsDataset",),
    "config": ("init_dataset",),
    "dataset": ("Dataset",),
    "distribute_files": ("DistributeFilesDataset",),
    "epoch_filter": ("EpochWiseFilter",),
    "hdf": ("HDFDataset", "NextGenHDFDataset"),
    "hdf_writers": ("HDFDatasetWriter", "SimpleHDFWriter"),
    "huggingface": ("HuggingFaceDataset",),
    "lm": ("LmDataset",),
    "map_dataset": ("MapDatasetBase", "MapDatasetWrapper"),
    "map_wrappers": ("ReturnnDatasetFullMapDataPipe", "ReturnnDatasetPerEpochMapDataPipe"),
    "meta": ("MetaDataset",),
    "multi_proc": ("MultiProcDataset",),
    "numpy_dump": ("NumpyDumpDataset",),
    "oggzip": ("ExtractAudioFeatures", "OggZipDataset"),
    "pipeline": (
        "BatchingIterDataPipe",
        "BucketOrderingIterDataPipe",
        "ChunkingIterDataPipe",
        "LenFilterDataPipe",
        "ShufflingDataPipe",
    ),
    "postprocessing": ("LaplaceOrdering", "PostprocessingDataset", "Sequential"),
    "sprint": ("SprintCacheDataset",),
    "static": ("StaticDataset",),
    "tensor_dict": ("Dim", "Tensor", "TensorDict"),
    "text_dict": ("TextDictDataset",),
    "translation": ("TranslationDataset",),
    "variable": ("VariableDataset",),
    "vocabularies": (
        "BytePairEncoding",
        "CharacterTargets",
        "HuggingFaceTokenizer",
        "SamplingBytePairEncoding",
        "SentencePieces",
        "Utf8ByteTargets",
        "Vocabulary",
    ),
    "wrappers": ("ReturnnDatasetIterDataPipe",),
}
__all__, __getattr__, __dir__ = lazy_exports(__name__, _HOMES)
