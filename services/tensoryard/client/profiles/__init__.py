"""`client` calls the converter. Files go up by `upload`, and come back as a `report` or `diff`."""
