"""The executor's client: torch calls go in, and RPCs come out.

`connection` hands a model to `calls`, `training` or `generation`. Each gets its programs from a
`tracing.export.Exporter`, and sends them through a `sender.Sender`.
"""
