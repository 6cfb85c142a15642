"""The table of formats, their readers, and in `decoding/` and `layout/` what the readers share."""
