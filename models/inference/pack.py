"""Read and write a model pack: a directory of JSON and ONNX files, with no pickle and no patient-level data."""

from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from models.errors import ModelError
from models.features.catalogue import FEATURE_COLUMNS, FEATURE_NAMES
from models.features.periods import PERIOD_COUNT
from models.inference.calibration import LogisticRecalibration
from models.inference.encoder import LstmEncoder
from models.inference.intervals import ResidualVariance, derive_residual_variance
from models.inference.linear import LinearModel
from models.inference.lstm import Lstm
from models.inference.manifest import FORMAT, Origin, PackManifest
from models.inference.model import RiskModel
from models.inference.tiers import Tiers
from models.inference.trees import TreeEnsemble

STARTER_DIRECTORY = Path(__file__).parents[1] / "starter"
MANIFEST = "manifest.json"
#: Every pack has these files.
REQUIRED_FILES = ("xgboost.json", "features.json", "calibration.json", "tiers.json")
#: The files that a manifest's checksums can name. Format 1 has no regression.json, and a small clinic no lstm.onnx.
FILES = ("xgboost.json", "lstm.onnx", "features.json", "calibration.json", "tiers.json", "regression.json")

_PackFiles = tuple[tuple[str, bytes], ...]  # names and contents


class _FormatHeader(Struct):
    format: int


class _FeaturesFile(Struct):
    typical: dict[str, float]  # name to imputation value, in the order that xgboost.json and tiers.json index
    lstm: LstmEncoder | None


class _CalibrationFile(Struct, omit_defaults=True):
    xgboost: LogisticRecalibration
    lstm: LogisticRecalibration
    alert_threshold: float
    clinic_average: float
    ages: tuple[int, int]
    first_admission_threshold: float | None = None
    residual_variance: ResidualVariance | None = None


@dataclass(frozen=True, eq=False)
class Pack:
    manifest: PackManifest
    model: RiskModel
    files: _PackFiles

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the file contents, so that a worker needs no shared disk and decodes the pack once."""
        return _decode_pack, (msgspec.json.encode(self.manifest), self.files)

    def __repr__(self) -> str:
        return f"Pack({self.id}, trained on {self.trained_on} data)"

    @property
    def id(self) -> str:
        return self.manifest.id

    @property
    def trained_on(self) -> Origin:
        return self.manifest.trained_on

    @property
    def simulated(self) -> bool:
        return self.manifest.simulated

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.manifest.inputs

    @property
    def mapping(self) -> dict[str, Any]:
        return self.manifest.mapping

    @property
    def ages(self) -> tuple[int, int]:
        return self.model.ages

    @property
    def alert_threshold(self) -> float:
        return self.model.alert_threshold

    @property
    def clinic_average(self) -> float:
        return self.model.clinic_average


def load_pack(path: Path | str) -> Pack:
    """Load the pack in the directory `path`, or the bundled simulated pack if `path` is "starter".

    Raise ModelError if the pack is damaged, has another format, or reads a feature that the catalogue lacks.
    """
    directory = STARTER_DIRECTORY if path == "starter" else Path(path)
    if not (directory / MANIFEST).is_file():
        raise ModelError(f"{directory} is not a model pack: it has no {MANIFEST}")
    try:
        manifest = (directory / MANIFEST).read_bytes()
        if (format_version := msgspec.json.decode(manifest, type=_FormatHeader).format) not in range(1, FORMAT + 1):
            raise ModelError(
                f"has format {format_version}, and this version reads formats 1 to {FORMAT}; upgrade t1d-cds"
            )
        checksums = msgspec.json.decode(manifest, type=PackManifest).checksums
        names = (name for name in FILES if name in REQUIRED_FILES or name in checksums)
        return _decode_pack(manifest, tuple((name, (directory / name).read_bytes()) for name in names))
    except ModelError as error:
        raise ModelError(f"the model pack {directory} {error}") from None
    except FileNotFoundError as error:
        raise ModelError(f"the model pack {directory} is damaged: {Path(error.filename).name} is missing") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"the model pack {directory} is damaged: {MANIFEST}: {error}") from None


def write_pack(directory: Path, manifest: PackManifest, model: RiskModel) -> Pack:
    """Write a pack into the existing `directory` and load it. The manifest gets checksums and an id, and goes last."""
    # A loaded model is written in the feature order that it was trained with, which its booster still has.
    names = model.trees.feature_names or FEATURE_NAMES
    tiers = model.tiers.map_columns(model.trees.get_booster_index)
    lstm, linear = model.optional_lstm, model.linear
    typical = dict(zip(names, model.trees.imputation_values.tolist(), strict=True))
    calibration = _CalibrationFile(
        model.calibration,
        model.lstm_calibration,
        model.alert_threshold,
        model.clinic_average,
        model.ages,
        model.first_admission_threshold,
        model.residual_variance if linear else None,  # format 1 derives it from the manifest
    )
    contents = (
        model.trees.booster_json,
        lstm.onnx if lstm else None,
        _encode_json(_FeaturesFile(typical, lstm.encoder if lstm else None)),
        _encode_json(calibration),
        _encode_json(tiers),
        _encode_json(linear) if linear else None,
    )
    files = tuple((name, content) for name, content in zip(FILES, contents, strict=True) if content is not None)
    manifest = msgspec.structs.replace(manifest, checksums=_compute_checksums(files))
    manifest = msgspec.structs.replace(manifest, id=_compute_pack_id(manifest))
    for name, content in (*files, (MANIFEST, _encode_json(manifest))):
        (directory / name).write_bytes(content)
    return load_pack(directory)


@lru_cache(maxsize=4)
def _decode_pack(manifest_json: bytes, files: _PackFiles) -> Pack:
    manifest = msgspec.json.decode(manifest_json, type=PackManifest)
    if manifest.id != _compute_pack_id(manifest):
        raise ModelError(f"is damaged: {MANIFEST} was changed after it was written")
    for name, checksum in _compute_checksums(files).items():
        if manifest.checksums.get(name) != checksum:
            raise ModelError(f"is damaged: {name} does not match its checksum")
    contents = dict(files)
    features = msgspec.json.decode(contents["features.json"], type=_FeaturesFile)
    names = list(features.typical)
    trees = TreeEnsemble(contents["xgboost.json"], list(features.typical.values()), names)
    tiers = msgspec.json.decode(contents["tiers.json"], type=Tiers)
    linear = msgspec.json.decode(contents.get("regression.json", b"null"), type=LinearModel | None)
    required = {
        *(features.lstm.current_names if features.lstm else ()),
        *(ramp.feature for term in (linear.terms if linear else ()) for ramp in term.ramps),
        *(names[index] for index in {*trees.split_features, *tiers.columns}),
    }
    if unknown := sorted(required - FEATURE_COLUMNS.keys()):
        raise ModelError(f"needs features that this version does not compute: {', '.join(unknown)}; upgrade t1d-cds")
    calibration = msgspec.json.decode(contents["calibration.json"], type=_CalibrationFile)
    model = RiskModel(
        trees=trees,
        calibration=calibration.xgboost,
        optional_lstm=Lstm(contents["lstm.onnx"], features.lstm) if features.lstm else None,
        lstm_calibration=calibration.lstm,
        tiers=tiers.map_columns(lambda index: FEATURE_COLUMNS[names[index]]),
        alert_threshold=calibration.alert_threshold,
        clinic_average=calibration.clinic_average,
        ages=calibration.ages,
        residual_variance=calibration.residual_variance or derive_residual_variance(manifest, len(trees.used_columns)),
        linear=linear,
        first_admission_threshold=calibration.first_admission_threshold,
    )
    if model.optional_lstm:
        _validate_lstm(model.optional_lstm)
    return Pack(manifest, model, files)


def _validate_lstm(lstm: Lstm) -> None:
    """Run the network once, so that an incompatible one fails at start-up instead of on the first call."""
    current = np.zeros((1, len(lstm.encoder.current)), np.float32)
    try:
        lstm.predict_weibull(current, np.zeros((1, PERIOD_COUNT, len(lstm.encoder.vocabulary)), np.float32))
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise ModelError(f"holds an LSTM that this onnxruntime cannot run: {str(error).splitlines()[0]}") from None


def _encode_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


def _compute_checksums(files: _PackFiles) -> dict[str, str]:
    return {name: sha256(content).hexdigest() for name, content in files}


def _compute_pack_id(manifest: PackManifest) -> str:
    """Return an id that ends in a digest of `manifest`, which includes the checksum of every file."""
    digest = sha256(msgspec.json.encode(msgspec.structs.replace(manifest, id=""), order="sorted")).hexdigest()
    population = manifest.recalibration.population if manifest.recalibration else manifest.population
    return f"{manifest.trained_on}-{population.last_day:%Y%m%d}-{digest[:10]}"
