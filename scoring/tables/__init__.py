"""Reading and writing of CSV, xlsx and Parquet tables, and ranking of teams from a table."""
