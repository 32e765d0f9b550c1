"""HTML pages, made from stored files with no model: the report of one run, and the parts that all reports share."""
