"""The stated limits on input. Each is above real use, and is checked before the memory or disk is spent."""

MAX_PIXELS = 250_000_000  # of one photo
MAX_PHOTO_BYTES = 1_000_000_000
MAX_ROWS = 5_000_000  # of a table, or photos in a folder
MAX_CELLS = 50_000_000
MAX_TABLE_BYTES = 500_000_000  # of a text table, or of a workbook once unpacked
MAX_UNPACKED_BYTES = 20_000_000_000  # of an archive, or of the photos in a parquet file
MAX_DEPTH = 100  # of the folders in an archive
