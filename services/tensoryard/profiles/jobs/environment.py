"""What every process that loads xprof has in its environment."""

XPROF_ENVIRONMENT = {
    # xprof's library links Google's storage client, which would otherwise look for credentials
    # at the cloud's metadata address if it were ever used.
    "NO_GCE_CHECK": "true",
    # Past this many events, the trace viewer drops the rest without a word.
    "TF_PROFILER_TRACE_VIEWER_MAX_EVENTS": str(2**31 - 1),
    "OPENBLAS_NUM_THREADS": "1",
}
