"""What the user asks for: options, study files, configs and git revisions."""
