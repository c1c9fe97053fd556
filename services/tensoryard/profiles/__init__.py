"""ProfileConverter: traces in, XProf tool data and answers out.

`service` translates each RPC into a call to `converter`, which keeps uploads in `storage`. To
answer a question that has no stored result, it runs one of the `jobs` in a worker process. There
the `readers` turn either format into the same columns, `analysis` makes a summary of those, and
`outputs` writes what each of the `tools` gives. `ui` serves XProf's own pages.
"""
