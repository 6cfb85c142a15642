"""Reading and writing small files safely: documents, tables, pages and the cache."""
