"""Read chosen columns of a CSV, TSV, JSON, JSON Lines or Parquet file."""
