"""Valid image and PDF files."""

import io
import random
import struct
import zlib

from pypdf import PdfWriter


def create_png(side=200):
    def create_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    generator = random.Random(side)
    rows = b"".join(b"\0" + generator.randbytes(side) for _ in range(side))
    header = create_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + create_chunk(b"IDAT", zlib.compress(rows)) + create_chunk(b"IEND", b"")


def create_pdf(page_count=1):
    writer, output = PdfWriter(), io.BytesIO()
    for _ in range(page_count):
        writer.add_blank_page(72, 72)
    writer.write(output)
    return output.getvalue()
