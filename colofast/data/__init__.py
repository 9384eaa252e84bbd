"""Video files, datasets and the latent cache."""

from colofast.data.cache import EncodedClip, LatentCache, default_cache_folder, weights_digest
from colofast.data.dataset import Annotated, Dataset, open_dataset, write_dataset
from colofast.data.holdout import hold_out
from colofast.data.labels import Clip, attributes_of, read_labels
from colofast.data.reading import fit_frame, frame_rate, read_frames
from colofast.data.writing import SYNTHETIC_NOTICE, contact_sheet, output_paths, save_clips

__all__ = [
    "SYNTHETIC_NOTICE",
    "Annotated",
    "Clip",
    "Dataset",
    "EncodedClip",
    "LatentCache",
    "attributes_of",
    "contact_sheet",
    "default_cache_folder",
    "fit_frame",
    "frame_rate",
    "hold_out",
    "open_dataset",
    "output_paths",
    "read_frames",
    "read_labels",
    "save_clips",
    "weights_digest",
    "write_dataset",
]
