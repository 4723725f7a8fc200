"""The image formats that are read, and the names of those that are not."""

import re

_PICTURE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".tif", ".tiff", ".webp")
ARRAY_SUFFIXES = (".fit", ".fits", ".fits.gz", ".fts", ".fz", ".npy")
SUFFIXES = (*_PICTURE_SUFFIXES, *ARRAY_SUFFIXES)
FITS_SIGNATURE, NPY_SIGNATURE = b"SIMPLE  =", b"\x93NUMPY"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEADER_BYTES = 348  # NIfTI's signature lies furthest in

# name -> (suffixes, signature at the start of the file)
_UNSUPPORTED = {
    "AVIF": (".avif", rb".{4}ftypavi[fs]"),
    "camera raw": (".arw .cr2 .cr3 .dng .nef .orf .raf .rw2", rb"II\*\0.{4}CR\x02\0|.{4}ftypcrx |FUJIFILMCCD|IIRO|IIU"),
    "DICOM": (".dcm .dicom", rb".{128}DICM"),
    "Gatan DM": (".dm3 .dm4", None),
    "HDF5": (".h5 .hdf5 .ims", rb"\x89HDF\r\n"),
    "HEIC": (".heic .heif", rb".{4}ftyp(hei[cmsx]|hev[cx]|m[is]f1)"),
    "JPEG 2000": (".j2k .jp2 .jpx", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51"),
    "JPEG XL": (".jxl", rb"\0\0\0\x0cJXL |\xff\x0a"),
    "Leica LIF": (".lif", rb"\x70\0\0\0.{4}\x2a"),
    "MRC": (".mrc .mrcs", rb".{208}MAP "),
    "NetCDF": (".nc", rb"CDF[\x01\x02\x05]"),
    "NIfTI": (".nii", rb".{344}n\+1\0"),
    "Nikon ND2": (".nd2", rb"\xda\xce\xbe\x0a"),
    "NRRD": (".nrrd", rb"NRRD000"),
    "Olympus": (".oib .oif .oir .vsi", rb"OLYMPUSRAWFORMAT"),
    "OpenEXR": (".exr", rb"v/1\x01"),
    "PDF": (".pdf", rb"%PDF-"),
    "Photoshop": (".psb .psd", rb"8BPS"),
    "PostScript": (".eps", rb"%!PS"),
    "SVG": (".svg", rb"(<\?xml.*)?<svg"),
    "Targa": (".tga", None),
    "Zeiss CZI": (".czi", rb"ZISRAWFILE"),
}
# TIFF and Netpbm under other names. Such a file is read when it is named, but folders are not searched for it.
_UNSEARCHED = ".btf .lsm .ndpi .pbm .pfm .pnm .ppm .qptiff .scn .stk .svs"
_NAMES = {suffix: name for name, (suffixes, _) in _UNSUPPORTED.items() for suffix in suffixes.split()}
UNSUPPORTED_SUFFIXES = tuple(sorted([*_NAMES, *_UNSEARCHED.split()]))


def unsupported_format(header: bytes, suffix: str) -> str | None:
    """Name the format of a file that could not be read, by its signature or else by its suffix."""
    for name, (_, signature) in _UNSUPPORTED.items():
        if signature and re.match(signature, header, re.DOTALL):
            return name
    return _NAMES.get(suffix.lower())
