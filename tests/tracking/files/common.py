import bz2
import gzip
import lzma
import sys
from pathlib import Path

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSORS = {
    "gz": lambda data: gzip.compress(data, mtime=0),
    "xz": lzma.compress,
    # With a checksum, as the zstd command writes it.
    "zst": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    "bz2": bz2.compress,
}


def write(content, name="file"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)
