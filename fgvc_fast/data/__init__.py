"""Any source becomes one table, and the table becomes batches."""
