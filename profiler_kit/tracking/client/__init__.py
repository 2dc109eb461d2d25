"""Talk to MLflow. This runs in a child process, which keeps its import and its chatter out of the caller."""
