"""The files and folders that both the parent and its workers must find."""

XSPACE_FILE = "plugins/profile/trace/host.xplane.pb"
"""Where TensorBoard looks for a profile, within a config's folder."""

SCRATCH_VARIABLE = "PROFKIT_SCRATCH"
"""Names the run's folder for temporary files, which the parent removes."""

PID_VARIABLE = "PROFKIT_PID"
"""The parent's process id."""

SHARED_FOLDER = "for-all-trials"
"""Within that folder, what every trial may write to."""
