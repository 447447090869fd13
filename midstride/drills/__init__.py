"""`midstride drill`: injects faults into a real run, and checks what reached the device against what is promised.

`drilling` is the entry point. It starts the run in another process (`drill_run`, `run_process`), whose workers have
`probes` that send `events` to the drill's `event_log`. `scenarios` injects each fault, and `checks` judges the result.
"""
