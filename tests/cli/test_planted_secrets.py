"""Nothing that could name a patient, and no pixel or feature, is in any file that featmem wrote."""

import base64
import hashlib
import shutil
import tempfile
from pathlib import Path

import featmem
from tests.support import picture, stored, write_dicom

HEADER = {
    "PatientName": "Zyxwood^Quillemina",
    "PatientBirthDate": "19370419",
    "IssuerOfPatientID": "Wombatshire-Registry",
    "AccessionNumber": "ACC7731905542",
    "StudyInstanceUID": "1.2.826.0.1.555123987",
}
CLASSES = {"rows": "Xanthomatosis", "columns": "Quasipneumonia"}
SITE, FOLDER, PASSPHRASE = "Saint-Ottilie-Infirmary", "export-of-Vexley", "tarragon lighthouse"


def spellings(secret):
    """The usual encodings; base 64 at each of its three alignments."""
    if isinstance(secret, str):
        yield from (secret.encode("utf-16-le"), secret.lower().encode())
        secret = secret.encode()
    yield from (secret, secret.hex().encode())
    pieces = (base64.b64encode(secret[start:])[:-4] for start in range(3))
    yield from (piece for piece in pieces if len(piece) >= 8)  # Ciphertext holds shorter ones.


def leaks(folders, secrets):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    written = b"".join(str(path).encode() + path.read_bytes() for path in files)
    return [secret for secret in secrets if any(form in written for form in spellings(secret))]


def test_no_planted_secret_is_written(cli, small_recipe, home, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("FEATMEM_PASSPHRASE", PASSPHRASE)
    secrets = [*HEADER.values(), *CLASSES.values(), SITE, FOLDER, PASSPHRASE]
    for kind, name in CLASSES.items():
        for seed in range(8):
            patient, path = f"MRN-90417-{seed}", Path(FOLDER, name, f"Scan-Oddfellow-{seed}.dcm")
            write_dicom(path, kind, seed, PatientID=patient, **HEADER)
            secrets += [patient, path.stem, hashlib.sha256(path.read_bytes()).digest()[:8]]
            secrets.append(picture(kind, seed).tobytes()[:24])

    cli("init", "--site", SITE, *small_recipe)
    cli("ingest", FOLDER, "--labels", "folders", "--split", "train")
    features = stored(featmem.open(), "features")
    secrets += [f.astype(dtype).tobytes()[:32] for f in features for dtype in ("<f2", "<f4")]
    cli("update", "--keep", "4")
    cli("evaluate", FOLDER, "--labels", "folders")
    cli("backup", "backup")
    cli("erase", "--patient", "MRN-90417-3", "--yes", "--receipt", "receipt.json")

    assert {"MRN-90417-3", HEADER["PatientName"]} <= set(leaks([Path(FOLDER)], secrets))
    shutil.rmtree(FOLDER)
    assert leaks([tmp_path, home], secrets) == []
