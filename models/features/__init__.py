"""PatientSnapshot to model inputs."""
