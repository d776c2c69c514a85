"""What is known of an image file before any pixel is decoded."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Header:
    """Text is stripped, and empty where the file has none. No repr: it identifies a patient."""

    is_dicom: bool
    frames: int
    encoding: str
    """The transfer syntax's name, or PNG, JPEG or TIFF."""
    modality: str = ""
    view: str = ""
    """ViewPosition, else the meaning of the view code."""
    patient_id: str = ""
    issuer: str = ""
    sop_uid: str = ""
    series_uid: str = ""
    study_uid: str = ""
    accession: str = ""
    burned_in: bool = False
    """The file says that text is burned into its pixels."""
