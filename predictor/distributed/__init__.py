"""One language model over the chips of several hosts, each of which runs one process.

Host 0, the leader, runs the job as it would alone, on a `GroupRuntime`. That passes each compile,
load and run on to the other hosts, the replayers, which know nothing of runs or requests.
"""
